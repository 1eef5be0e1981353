package main

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"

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
