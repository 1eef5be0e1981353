// Package placement decides which hosts hold the replicas of many raft groups.
//
// Each group is a [Shard], whose tags say what it needs:
//
//	placement:member        3;geo:region=us-central1  3 voters, on hosts that match every filter
//	placement:replica:read  6;host:class=storage      a group of 6 non-voters named read
//	placement:cover         host:class=compute        a non-voter on every other matching host
//	placement:vary          geo:zone;geo:rack         members share no value of these host tags,
//	                                                  and other groups spread evenly over them
//	placement:delete        orders                    no replica at all; the value is the shard's ID
//
// A filter is key=value, or a bare key for a host that has the tag. [Plan] returns the moves that
// meet the tags and balance the load. It is pure; package fleet makes the moves on live groups.
package placement

import (
	"cmp"
	"fmt"
	"slices"
)

// Host is a machine that can hold one replica of each shard.
type Host struct {
	ID   string            `json:"id"`
	Tags map[string]string `json:"tags,omitempty"`
	// Capacity is its share of the load, relative to the other hosts. Zero means 1.
	Capacity float64 `json:"capacity,omitempty"`
	// Down has its replicas replaced. A host that is not listed counts as down.
	Down bool `json:"down,omitempty"`
	// Drain has its replicas moved away.
	Drain bool `json:"drain,omitempty"`
}

// Shard is one raft group.
type Shard struct {
	ID string `json:"id"`
	// Tags say what it needs. Those that do not begin with "placement:" are the application's own.
	Tags     map[string]string `json:"tags,omitempty"`
	Replicas []Replica         `json:"replicas"`
	// Avoid names hosts that its members and named groups use only for want of a free one.
	Avoid []string `json:"avoid,omitempty"`
}

// Replica is a shard's copy on one host.
type Replica struct {
	Host string `json:"host"`
	// Group is GroupMember, GroupCover, or the name in a placement:replica tag.
	Group string `json:"group"`
}

// The groups that no placement:replica tag may name.
const (
	GroupMember = "member" // the voters
	GroupCover  = "cover"
)

// Result is a plan. Every list is sorted by shard.
type Result struct {
	// Moves are in the order in which to make them. A shard's creations come before its deletions,
	// except where a replica changes its group: that host's deletion comes just before its creation.
	Moves []Move `json:"moves"`
	// Unplaced has what the moves leave undone.
	Unplaced []Unplaced `json:"unplaced"`
	// Shards are as the moves leave them. They share their Tags with those that were passed in.
	Shards []Shard `json:"shards"`
}

// Action is a kind of move.
type Action string

// The moves.
const (
	ActionCreate Action = "create"
	ActionDelete Action = "delete"
)

// Move creates or deletes one replica.
type Move struct {
	Action Action `json:"action"`
	Shard  string `json:"shard"`
	Host   string `json:"host"`
	Group  string `json:"group"`
	Reason string `json:"reason"`
}

// Unplaced says what a shard lacks, and why.
type Unplaced struct {
	Shard string `json:"shard"`
	// Group is empty for CauseInvalid. Missing is 0 then, and for GroupCover, which has no count.
	Group   string `json:"group"`
	Missing int    `json:"missing"`
	Cause   Cause  `json:"cause"`
	Reason  string `json:"reason"`
}

// Cause tells apart the reasons for an Unplaced.
type Cause string

// Why a shard is not as its tags ask.
const (
	CauseImpossible Cause = "impossible" // no placement on these hosts has all of its replicas
	CauseBudget     Cause = "budget"     // the search over several vary keys gave up; there may be one
	CauseInvalid    Cause = "invalid"    // its tags or replicas make no sense, so none of it is deleted
)

// Plan returns the moves that give each shard what its tags ask for, and balance the replicas over
// the hosts by capacity. Equal input in any order gives equal output, and to plan the result again
// moves nothing. It deletes no member unless the shard has its full count without it, on hosts that
// are neither down nor draining, or is marked for deletion. A group whose filters match no host keeps
// its replicas.
//
// Trouble with one shard stops that shard alone, and shows in Result.Unplaced. The error is for a
// missing or repeated ID, or a capacity that is not positive.
func Plan(hosts []Host, shards []Shard) (Result, error) {
	hosts, err := sortedByID("host", hosts, func(h Host) string { return h.ID })
	if err != nil {
		return Result{}, err
	}
	shards, err = sortedByID("shard", shards, func(s Shard) string { return s.ID })
	if err != nil {
		return Result{}, err
	}
	p, err := newPool(hosts, shards)
	if err != nil {
		return Result{}, err
	}

	// All shards let go of what they do not need before any chooses a host by its load.
	layouts := make([]*layout, len(shards))
	for i := range shards {
		layouts[i] = p.newLayout(&shards[i])
	}
	for _, l := range layouts {
		l.trim()
	}
	p.total.sort()
	p.placed.sort()
	for _, l := range layouts {
		l.placeMembers()
	}
	// A move for balance may free a host on which its shard's non-voters spread better.
	for moved := layouts; len(moved) > 0; moved = p.balance(layouts) {
		for _, l := range moved {
			l.arrange()
		}
	}

	r := Result{Moves: []Move{}, Unplaced: []Unplaced{}, Shards: shards}
	for i, l := range layouts {
		after := l.outcome()
		r.Moves, r.Unplaced = l.appendMoves(r.Moves, after), l.appendUnplaced(r.Unplaced)
		shards[i].Replicas = p.named(after)
	}
	return r, nil
}

// sortedByID returns a sorted copy, in which every ID is there and there once.
func sortedByID[T Host | Shard](noun string, list []T, id func(T) string) ([]T, error) {
	sorted := append(make([]T, 0, len(list)), list...)
	slices.SortFunc(sorted, func(a, b T) int { return cmp.Compare(id(a), id(b)) })
	for i := range sorted {
		switch {
		case id(sorted[i]) == "":
			return nil, fmt.Errorf("placement: a %s has no ID", noun)
		case i > 0 && id(sorted[i]) == id(sorted[i-1]):
			return nil, fmt.Errorf("placement: %s %q is listed twice", noun, id(sorted[i]))
		}
	}
	return sorted, nil
}
