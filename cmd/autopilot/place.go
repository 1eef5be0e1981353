package main

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/autopilot/autopilot/internal/document"
	"github.com/autopilot/autopilot/placement"
)

type placeCommand struct {
	File string `arg:"" help:"Hosts and shards in YAML or JSON, or - for standard input."`
	jsonFlag
}

func (c placeCommand) Run(e *env) error {
	in, name, err := e.open(c.File)
	if err != nil {
		return err
	}
	defer in.Close()
	file, err := readPlacementFile(in)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	result, err := placement.Plan(file.hosts, file.shards)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if c.JSON {
		return writeJSON(e.out, result)
	}

	var text bytes.Buffer
	var moves, unplaced [][]string
	for _, m := range result.Moves {
		moves = append(moves, []string{m.Shard, fmt.Sprintf("%s %s on %s", m.Action, m.Group, m.Host), m.Reason})
	}
	for _, u := range result.Unplaced {
		what := fmt.Sprintf("%s lacks %d", u.Group, u.Missing)
		if u.Missing == 0 {
			what = "nothing is deleted"
		}
		unplaced = append(unplaced, []string{u.Shard, what, u.Reason})
	}
	if len(moves) == 0 {
		text.WriteString("Nothing will move.\n\n")
	}
	writeSection(&text, "Moves", moves)
	writeSection(&text, "Replicas on each host", loadRows(file, result.Shards))
	writeSection(&text, "Not placed", unplaced)
	return e.show(&text)
}

func loadRows(file placementFile, placed []placement.Shard) [][]string {
	notes, most := map[string]string{}, 0
	count := func(shards []placement.Shard) map[string]int {
		load := map[string]int{}
		for _, s := range shards {
			for _, r := range s.Replicas {
				load[r.Host]++
				notes[r.Host], most = " (not listed)", max(most, load[r.Host])
			}
		}
		return load
	}
	before, after := count(file.shards), count(placed)
	for _, h := range file.hosts {
		notes[h.ID] = ""
		switch {
		case h.Down:
			notes[h.ID] = " (down)"
		case h.Drain:
			notes[h.ID] = " (draining)"
		case h.Capacity != 1:
			notes[h.ID] = fmt.Sprintf(" (capacity %v)", h.Capacity)
		}
	}
	if len(notes) == 0 {
		return nil
	}
	bar := func(n int) string {
		const width = 24
		full := max(most, width)
		return strings.TrimRight(fmt.Sprintf("%*d %s", len(fmt.Sprint(most)), n, strings.Repeat("█", (n*width+full-1)/full)), " ")
	}
	rows := [][]string{{"HOST", "BEFORE", "AFTER"}}
	for _, id := range slices.Sorted(maps.Keys(notes)) {
		rows = append(rows, []string{id + notes[id], bar(before[id]), bar(after[id])})
	}
	return rows
}

// A placementFile is the input of place. placement/README.md has its keys.
type placementFile struct {
	hosts  []placement.Host
	shards []placement.Shard
}

func readPlacementFile(r io.Reader) (f placementFile, err error) {
	root, err := document.LargeFile.Parse(r)
	if err != nil {
		return f, err
	}
	var hosts, shards document.Value
	err = root.Fields(
		document.Key("hosts", func(v document.Value) error { hosts = v; return eachOnce(v, maxHosts, f.readHost) }),
		document.Key("shards", func(v document.Value) error { shards = v; return eachOnce(v, maxShards, f.readShard) }),
	)
	switch {
	case err != nil:
		return f, err
	case !hosts.Given():
		return f, root.Errorf(`"hosts" is missing`)
	case !shards.Given():
		return f, root.Errorf(`"shards" is missing`)
	}
	return f, f.checkSize()
}

// eachOnce reads a list in which every item has an ID of its own.
func eachOnce(list document.Value, most int, read func(document.Value) (id string, err error)) error {
	seen := map[string]document.Value{}
	return list.EachOf(most, func(v document.Value) error {
		id, err := read(v)
		switch first, twice := seen[id]; {
		case err != nil:
			return err
		case id == "":
			return v.Errorf(`"id" is missing`)
		case twice:
			return v.Errorf("the ID %q is already that of %s, on line %d", id, first.Path, first.Line)
		}
		seen[id] = v
		return nil
	})
}

func (f *placementFile) readHost(v document.Value) (string, error) {
	h := placement.Host{Capacity: 1}
	err := v.Fields(
		document.Key("id", document.Text(&h.ID)),
		document.Key("tags", document.Tags(&h.Tags)),
		document.Key("capacity", document.Positive(&h.Capacity)),
		document.Key("down", document.Boolean(&h.Down)),
		document.Key("drain", document.Boolean(&h.Drain)),
	)
	f.hosts = append(f.hosts, h)
	return h.ID, err
}

func (f *placementFile) readShard(v document.Value) (string, error) {
	var s placement.Shard
	readReplica := func(v document.Value) error {
		r := placement.Replica{Group: placement.GroupMember}
		if err := v.Fields(document.Key("host", document.Text(&r.Host)), document.Key("group", document.Text(&r.Group))); err != nil {
			return err
		}
		if r.Host == "" {
			return v.Errorf(`"host" is missing`)
		}
		if lower := strings.ToLower(r.Group); lower == placement.GroupMember || lower == placement.GroupCover {
			r.Group = lower
		}
		s.Replicas = append(s.Replicas, r)
		return nil
	}
	readAvoided := func(v document.Value) error {
		s.Avoid = append(s.Avoid, "")
		return document.Text(&s.Avoid[len(s.Avoid)-1])(v)
	}
	err := v.Fields(
		document.Key("id", document.Text(&s.ID)),
		document.Key("tags", document.Tags(&s.Tags)),
		document.Key("replicas", func(v document.Value) error { return v.EachOf(maxHosts, readReplica) }),
		document.Key("avoid", func(v document.Value) error { return v.EachOf(maxAvoided, readAvoided) }),
	)
	f.shards = append(f.shards, s)
	return s.ID, err
}

// The limits of a placement file, which docs/guarantees.md states. A small file can ask for much, as the
// planner looks at every host for each rule, and a shard may cover them all.
const (
	maxHosts, maxShards = 50_000, 250_000
	maxAvoided          = 100
	maxComparisons      = 20_000_000
	maxReplicas         = 2_000_000
)

func isRule(tag string) bool {
	return strings.HasPrefix(tag, "placement:") && tag != "placement:delete"
}

func (f placementFile) checkSize() error {
	rules, comparisons := map[string]bool{}, 0
	for _, s := range f.shards {
		for key, value := range s.Tags {
			if isRule(key) && !rules[value] {
				rules[value], comparisons = true, comparisons+len(f.hosts)*max(1, strings.Count(value, ";"))
			}
		}
	}
	if comparisons > maxComparisons {
		return fmt.Errorf("the hosts, times the different filters and vary keys, are more than %d", maxComparisons)
	}

	if len(f.hosts)*len(f.shards) <= maxReplicas {
		return nil
	}
	covered, total := map[string]int{}, 0
	for _, s := range f.shards {
		asked := 0
		for key, value := range s.Tags {
			if key == "placement:cover" {
				if _, known := covered[value]; !known {
					covered[value] = f.covered(value)
				}
				asked += covered[value]
			} else if isRule(key) {
				number, _, _ := strings.Cut(value, ";")
				count, _ := strconv.ParseUint(strings.TrimSpace(number), 10, 16) // the planner reports a bad one
				asked += int(count)
			}
		}
		total += min(asked, len(f.hosts))
		if total > maxReplicas {
			return fmt.Errorf("the shards ask for more than %d replicas", maxReplicas)
		}
	}
	return nil
}

// covered has the planner tell how many hosts match the filters of a placement:cover.
func (f placementFile) covered(filters string) int {
	probe := placement.Shard{ID: "probe", Tags: map[string]string{"placement:member": "1", "placement:cover": filters}}
	result, _ := placement.Plan(f.hosts, []placement.Shard{probe}) // the real plan reports any error
	return len(result.Moves)
}
