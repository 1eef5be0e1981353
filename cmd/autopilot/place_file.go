package main

import (
	"io"
	"strings"

	doc "github.com/autopilot/autopilot/internal/document"
	"github.com/autopilot/autopilot/placement"
)

// A placementFile is the input of place. docs/placement.md has its keys.
type placementFile struct {
	hosts  []placement.Host
	shards []placement.Shard
}

func readPlacementFile(r io.Reader) (f placementFile, err error) {
	root, err := doc.LargeFile.Parse(r)
	if err != nil {
		return f, err
	}
	var hosts, shards doc.Value
	err = root.Fields(
		doc.Key("hosts", func(v doc.Value) error { hosts = v; return eachOnce(v, maxHosts, f.readHost) }),
		doc.Key("shards", func(v doc.Value) error { shards = v; return eachOnce(v, maxShards, f.readShard) }),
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
func eachOnce(list doc.Value, most int, read func(doc.Value) (id string, err error)) error {
	seen := map[string]doc.Value{}
	return list.EachOf(most, func(v doc.Value) error {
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

func (f *placementFile) readHost(v doc.Value) (string, error) {
	h := placement.Host{Capacity: 1}
	err := v.Fields(
		doc.Key("id", doc.Text(&h.ID)),
		doc.Key("tags", doc.Tags(&h.Tags)),
		doc.Key("capacity", doc.Positive(&h.Capacity)),
		doc.Key("down", doc.Boolean(&h.Down)),
		doc.Key("drain", doc.Boolean(&h.Drain)),
	)
	f.hosts = append(f.hosts, h)
	return h.ID, err
}

func (f *placementFile) readShard(v doc.Value) (string, error) {
	var s placement.Shard
	readReplica := func(v doc.Value) error {
		r := placement.Replica{Group: placement.GroupMember}
		if err := v.Fields(doc.Key("host", doc.Text(&r.Host)), doc.Key("group", doc.Text(&r.Group))); err != nil {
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
	readAvoided := func(v doc.Value) error {
		s.Avoid = append(s.Avoid, "")
		return doc.Text(&s.Avoid[len(s.Avoid)-1])(v)
	}
	err := v.Fields(
		doc.Key("id", doc.Text(&s.ID)),
		doc.Key("tags", doc.Tags(&s.Tags)),
		doc.Key("replicas", func(v doc.Value) error { return v.EachOf(maxHosts, readReplica) }),
		doc.Key("avoid", func(v doc.Value) error { return v.EachOf(maxAvoided, readAvoided) }),
	)
	f.shards = append(f.shards, s)
	return s.ID, err
}
