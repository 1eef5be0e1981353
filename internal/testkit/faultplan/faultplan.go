// Package faultplan draws seeded schedules of faults. Package safety runs them beside a paused autopilot, and the module in
// peers beside raft alone and hashicorp/raft-autopilot.
package faultplan

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/racy"
)

// The stages of a schedule. Faults begin only in the storm, and the lasting ones end with the lull.
const (
	Storm    = 15 * time.Second
	Lull     = 40 * time.Second
	Recovery = 5 * time.Second
)

const (
	// MostServers is how many servers joins may make.
	MostServers = 7
	// Names has a letter for each server.
	Names = "abcdefghijklmnopqrstuvwxyz"
)

// The waits within the events of WipedVoters.
const (
	ToSettle  = 200 * time.Millisecond  // for the writes that a killed server has helped to acknowledge
	ToDepose  = 4250 * time.Millisecond // for a write to block the leader's loop, and for another to be elected
	ToMislead = 3 * time.Second         // for the old leader to reach a wiped server
)

// A Family is a kind of schedule.
type Family string

const (
	// FixedFaults has only events that happen whatever the cluster's state, so every run meets the same.
	FixedFaults Family = "fixed faults"
	// Displacements also takes disks, addresses and IDs for good, where raft can survive that just then.
	Displacements Family = "displacements"
	// WipedVoters crashes and wipes voters from the moment of their bootstrap.
	WipedVoters Family = "wiped voters"
)

// A Schedule is all that a seed decides, with the target of each event. It does not depend on how a run
// goes, so a run with the autopilot paused gets the same one.
type Schedule struct {
	Seed   uint64
	Family Family

	Voters, Standbys int
	Zoned            bool
	Hasty            bool // the autopilot's waits are short, so that it does much within one schedule
	Compacts         bool
	// Audited has the Promoter wrapped, to see each State that the leader plans on. The leader then makes a pass
	// at each poll. Without it the leader rests, as it does for most users.
	Audited bool

	WriteEvery time.Duration
	Idle       time.Duration // until the client begins
	FaultsEnd  time.Duration

	// For WipedVoters.
	PerWrite  time.Duration // of a sound disk, so that crashes fall between writes
	Saturated bool          // it has more clients than the disks can serve
	NoPreVote bool
	Careful   bool // it wipes no disk that would leave half of the voters empty

	Events []Event
}

// An Event names servers by their places: a is the first, and a server that takes over its address is a too.
type Event struct {
	At, Lasts time.Duration
	Kind      string
	ID, Other raft.ServerID

	Delay      time.Duration // of what is slow
	Everywhere bool          // the fault of a disk or an FSM hits every server
	WithOther  bool          // a partition has both servers on one side
	Listed     bool          // the list says that a killed server has failed
	Distortion string
	Settings   autopilot.Config
}

// mix has the weight of each kind of event.
var mix = []struct {
	weight int
	kind   string
}{
	{12, "kill"}, {3, "kill zone"},
	{6, "partition"}, {3, "partition zone"}, {4, "cut"}, {4, "slow link"},
	{8, "hang disk"}, {4, "fill disk"}, {6, "slow disk"},
	{6, "stick FSM"}, {4, "slow FSM"},
	{4, "join"},
	{6, "drain"}, {4, "prefer"}, {4, "configure"}, {1, "pause"},
	{3, "transfer"}, {2, "hand over"}, {2, "remove"},
	{8, "distort"},
}

// displacing has the events that Displacements adds to the mix. It adds each four times.
var displacing = []string{"wipe", "move", "move", "reuse", "reuse", "exchange"}

var delays = map[string][]time.Duration{
	"slow link": {20 * time.Millisecond, 100 * time.Millisecond, 300 * time.Millisecond},
	"slow disk": {50 * time.Millisecond, 300 * time.Millisecond, 700 * time.Millisecond, 3 * time.Second},
	"slow FSM":  {100 * time.Millisecond, 400 * time.Millisecond, 2 * time.Second},
}

// distortions has the ways in which a list can be wrong.
var distortions = slices.DeleteFunc(
	[]string{"fails", "has misaddressed", "has only", "is slow", "lacks", "says failed of", "says left of", "stays as it is now"},
	func(name string) bool { return racy.Detector && name == "has misaddressed" })

// Dice are a seeded source of choices.
type Dice struct{ *rand.Rand }

// NewDice returns one of the streams of a seed.
func NewDice(seed, stream uint64) Dice { return Dice{rand.New(rand.NewPCG(seed, stream))} }

// Pick returns one of some values.
func Pick[T any](d Dice, from ...T) T { return from[d.IntN(len(from))] }

func (d Dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func (d Dice) upTo(limit time.Duration) time.Duration { return time.Duration(d.Int64N(int64(limit))) }

// server draws one of the first so many.
func (d Dice) server(of int) raft.ServerID { return raft.ServerID(Names[d.IntN(of)]) }

// Draw returns the schedule of a seed.
func Draw(seed uint64) Schedule {
	d := NewDice(seed, 0)
	p := Pick(d, Schedule{Voters: 3}, Schedule{Voters: 5}, Schedule{Voters: 3, Standbys: 1}, Schedule{Voters: 3, Standbys: 2},
		Schedule{Voters: 5, Standbys: 1}, Schedule{Voters: 3, Standbys: 3, Zoned: true})
	p.Seed, p.Family, p.FaultsEnd = seed, FixedFaults, Storm+Lull
	p.Hasty, p.Compacts, p.Audited, p.WriteEvery = d.oneIn(2), d.oneIn(2), d.oneIn(2), 250*time.Millisecond
	switch n := d.IntN(10); {
	case n < 3:
		p.Idle = Storm + 5*time.Second
	case n == 3:
		p.WriteEvery = 50 * time.Millisecond
	}

	var kinds []string
	for _, m := range mix {
		kinds = append(kinds, slices.Repeat([]string{m.kind}, m.weight)...)
	}
	if seed%5 == 0 {
		p.Family, kinds = Displacements, append(kinds, slices.Repeat(displacing, 4)...)
	}
	// Among many events, a leader seldom keeps a fault for long while the others stay sound.
	events, badLeader := Pick(d, 3, 6, 12, 24), seed%10 == 3
	if badLeader {
		events = Pick(d, 1, 2, 3)
	}
	var at time.Duration
	for range events {
		// Faults come in bursts, some within a round trip of each other.
		at = (at + d.upTo(Pick(d, 100*time.Millisecond, time.Second, Storm))) % Storm
		lasts := Pick(d, d.upTo(time.Second), d.upTo(10*time.Second), Storm+Lull-at)
		p.Events = append(p.Events, Event{At: at, Lasts: lasts, Kind: Pick(d, kinds...)})
	}
	slices.SortStableFunc(p.Events, func(a, b Event) int { return cmp.Compare(a.At, b.At) })
	p.aim(d)
	if badLeader {
		kind := []string{"hang disk", "stick FSM"}[seed/10%2]
		p.Events = slices.Insert(p.Events, 0, Event{Lasts: p.FaultsEnd, Kind: kind, ID: "a", Other: "a"})
	}
	return p
}

// aim gives each event its target and its details. A third aim at the server that is meant to lead by then.
func (p *Schedule) aim(d Dice) {
	servers, leader := p.Voters+p.Standbys, raft.ServerID("a")
	for i := range p.Events {
		e := &p.Events[i]
		e.ID, e.Other = d.server(servers), d.server(servers)
		if d.oneIn(3) {
			e.ID = leader
		}
		e.Everywhere, e.WithOther, e.Listed = d.oneIn(8), d.oneIn(2), d.oneIn(2)
		if choices := delays[e.Kind]; choices != nil {
			e.Delay = Pick(d, choices...)
		}
		switch e.Kind {
		case "join":
			servers = min(servers+1, MostServers)
		case "prefer":
			leader = e.ID
		case "transfer":
			leader = e.Other
		case "distort":
			e.Distortion = Pick(d, distortions...)
		case "configure":
			e.Settings = autopilot.Config{
				MinQuorum: Pick(d, 3, 3, 2, 1), TargetVoters: Pick(d, 0, 3, 3, 5), ZoneTag: Pick(d, "", "zone"),
				UpgradeMigration: d.oneIn(2), CleanupDeadServers: !d.oneIn(4),
			}
		}
	}
}

// DrawWipes returns about 45 faults, each of which lasts until an event mends it.
func DrawWipes(seed uint64) Schedule {
	d := NewDice(seed, 0)
	p := Schedule{
		Seed: seed, Family: WipedVoters, Voters: Pick(d, 2, 3, 3, 3, 3, 4, 5), Standbys: d.IntN(2), Hasty: true,
		Compacts: d.oneIn(2), Audited: d.oneIn(2), Saturated: d.oneIn(5), NoPreVote: d.oneIn(5),
		WriteEvery: 200 * time.Millisecond, PerWrite: time.Duration(d.IntN(60)) * time.Millisecond,
	}
	p.Careful = p.Voters > 2 && !d.oneIn(3)
	if p.Saturated {
		p.PerWrite = p.PerWrite/2 + 50*time.Millisecond
	}
	kinds := []string{
		"kill", "kill", "partition", "crash", "wipe voter", "wipe voter", "wipe voter", "restart", "hang disk", "depose and wipe", "heal",
		"mend", "mend", "mend", "mend", "mend",
	}
	takes := map[string]time.Duration{"wipe voter": ToSettle, "depose and wipe": ToDepose + ToSettle + ToMislead}
	for pace := Pick(d, 900*time.Millisecond, 2*time.Second); p.FaultsEnd < 45*pace; {
		at := p.FaultsEnd + time.Duration(d.ExpFloat64()*float64(pace))
		e := Event{At: at, Kind: Pick(d, kinds...), ID: d.server(p.Voters + p.Standbys), Other: d.server(p.Voters + p.Standbys), WithOther: true}
		p.Events, p.FaultsEnd = append(p.Events, e), at+takes[e.Kind]+time.Millisecond
	}
	for i := range p.Events {
		p.Events[i].Lasts = p.FaultsEnd - p.Events[i].At
	}
	return p
}

func (p Schedule) String() string {
	return fmt.Sprintf("seed %d, %s: %d voters, %d standbys, zoned %t, hasty %t, compacts %t, audited %t, a write every %s after %s",
		p.Seed, p.Family, p.Voters, p.Standbys, p.Zoned, p.Hasty, p.Compacts, p.Audited, p.WriteEvery, p.Idle)
}
