package safety_test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// The stages of a schedule. Faults begin only in the storm, and the lasting ones end with the lull.
const (
	storm    = 15 * time.Second
	lull     = 40 * time.Second
	recovery = 5 * time.Second
)

// A family is a kind of schedule.
type family string

const (
	// fixedFaults has only events that happen whatever the cluster's state, so every run meets the same.
	fixedFaults family = "fixed faults"
	// displacements also takes disks, addresses and IDs for good, where raft can survive that just then.
	displacements family = "displacements"
	// wipedVoters crashes and wipes voters from the moment of their bootstrap.
	wipedVoters family = "wiped voters"
)

// A schedule is all that a seed decides, with the target of each event. It does not depend on how a run
// goes, so a run with the autopilot paused gets the same one.
type schedule struct {
	seed   uint64
	family family

	voters, standbys int
	zoned            bool
	hasty            bool // the autopilot's waits are short, so that it does much within one schedule
	compacts         bool
	// audited has the Promoter wrapped, to see each State that the leader plans on. The leader then makes a pass
	// at each poll. Without it the leader rests, as it does for most users.
	audited bool

	writeEvery time.Duration
	idle       time.Duration // until the client begins
	faultsEnd  time.Duration

	// For wipedVoters.
	perWrite  time.Duration // of a sound disk, so that crashes fall between writes
	saturated bool          // it has more clients than the disks can serve
	noPreVote bool
	careful   bool // it wipes no disk that would leave half of the voters empty

	events []event
}

// An event names servers by their places: a is the first, and a server that takes over its address is a too.
type event struct {
	at, lasts time.Duration
	kind      string
	id, other raft.ServerID

	delay      time.Duration // of what is slow
	everywhere bool          // the fault of a disk or an FSM hits every server
	withOther  bool          // a partition has both servers on one side
	listed     bool          // the list says that a killed server has failed
	distortion string
	settings   autopilot.Config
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

// displacing has the events that displacements adds to the mix. It adds each four times.
var displacing = []string{"wipe", "move", "move", "reuse", "reuse", "exchange"}

var delays = map[string][]time.Duration{
	"slow link": {20 * time.Millisecond, 100 * time.Millisecond, 300 * time.Millisecond},
	"slow disk": {50 * time.Millisecond, 300 * time.Millisecond, 700 * time.Millisecond, 3 * time.Second},
	"slow FSM":  {100 * time.Millisecond, 400 * time.Millisecond, 2 * time.Second},
}

type dice struct{ *rand.Rand }

func newDice(seed, stream uint64) dice { return dice{rand.New(rand.NewPCG(seed, stream))} }

func pick[T any](d dice, from ...T) T { return from[d.IntN(len(from))] }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func (d dice) upTo(limit time.Duration) time.Duration { return time.Duration(d.Int64N(int64(limit))) }

// server draws one of the first so many.
func (d dice) server(of int) raft.ServerID { return raft.ServerID(names[d.IntN(of)]) }

func drawSchedule(seed uint64) schedule {
	d := newDice(seed, 0)
	p := pick(d, schedule{voters: 3}, schedule{voters: 5}, schedule{voters: 3, standbys: 1}, schedule{voters: 3, standbys: 2},
		schedule{voters: 5, standbys: 1}, schedule{voters: 3, standbys: 3, zoned: true})
	p.seed, p.family, p.faultsEnd = seed, fixedFaults, storm+lull
	p.hasty, p.compacts, p.audited, p.writeEvery = d.oneIn(2), d.oneIn(2), d.oneIn(2), 250*time.Millisecond
	switch n := d.IntN(10); {
	case n < 3:
		p.idle = storm + 5*time.Second
	case n == 3:
		p.writeEvery = 50 * time.Millisecond
	}

	var kinds []string
	for _, m := range mix {
		kinds = append(kinds, slices.Repeat([]string{m.kind}, m.weight)...)
	}
	if seed%5 == 0 {
		p.family, kinds = displacements, append(kinds, slices.Repeat(displacing, 4)...)
	}
	// Among many events, a leader seldom keeps a fault for long while the others stay sound.
	events, badLeader := pick(d, 3, 6, 12, 24), seed%10 == 3
	if badLeader {
		events = pick(d, 1, 2, 3)
	}
	var at time.Duration
	for range events {
		// Faults come in bursts, some within a round trip of each other.
		at = (at + d.upTo(pick(d, 100*time.Millisecond, time.Second, storm))) % storm
		lasts := pick(d, d.upTo(time.Second), d.upTo(10*time.Second), storm+lull-at)
		p.events = append(p.events, event{at: at, lasts: lasts, kind: pick(d, kinds...)})
	}
	slices.SortStableFunc(p.events, func(a, b event) int { return cmp.Compare(a.at, b.at) })
	p.aim(d)
	if badLeader {
		kind := []string{"hang disk", "stick FSM"}[seed/10%2]
		p.events = slices.Insert(p.events, 0, event{lasts: p.faultsEnd, kind: kind, id: "a", other: "a"})
	}
	return p
}

// aim gives each event its target and its details. A third aim at the server that is meant to lead by then.
func (p *schedule) aim(d dice) {
	servers, leader := p.voters+p.standbys, raft.ServerID("a")
	for i := range p.events {
		e := &p.events[i]
		e.id, e.other = d.server(servers), d.server(servers)
		if d.oneIn(3) {
			e.id = leader
		}
		e.everywhere, e.withOther, e.listed = d.oneIn(8), d.oneIn(2), d.oneIn(2)
		if choices := delays[e.kind]; choices != nil {
			e.delay = pick(d, choices...)
		}
		switch e.kind {
		case "join":
			servers = min(servers+1, mostServers)
		case "prefer":
			leader = e.id
		case "transfer":
			leader = e.other
		case "distort":
			e.distortion = pick(d, slices.Sorted(maps.Keys(distortions(nil, "", "")))...)
		case "configure":
			e.settings = autopilot.Config{
				MinQuorum: pick(d, 3, 3, 2, 1), TargetVoters: pick(d, 0, 3, 3, 5), ZoneTag: pick(d, "", "zone"),
				UpgradeMigration: d.oneIn(2), CleanupDeadServers: !d.oneIn(4),
			}
		}
	}
}

// drawWipes returns about 45 faults, each of which lasts until an event mends it.
func drawWipes(seed uint64) schedule {
	d := newDice(seed, 0)
	p := schedule{
		seed: seed, family: wipedVoters, voters: pick(d, 2, 3, 3, 3, 3, 4, 5), standbys: d.IntN(2), hasty: true,
		compacts: d.oneIn(2), audited: d.oneIn(2), saturated: d.oneIn(5), noPreVote: d.oneIn(5),
		writeEvery: 200 * time.Millisecond, perWrite: time.Duration(d.IntN(60)) * time.Millisecond,
	}
	p.careful = p.voters > 2 && !d.oneIn(3)
	if p.saturated {
		p.perWrite = p.perWrite/2 + 50*time.Millisecond
	}
	kinds := []string{
		"kill", "kill", "partition", "crash", "wipe voter", "wipe voter", "wipe voter", "restart", "hang disk", "depose and wipe", "heal",
		"mend", "mend", "mend", "mend", "mend",
	}
	takes := map[string]time.Duration{"wipe voter": toSettle, "depose and wipe": toDepose + toSettle + toMislead}
	for pace := pick(d, 900*time.Millisecond, 2*time.Second); p.faultsEnd < 45*pace; {
		at := p.faultsEnd + time.Duration(d.ExpFloat64()*float64(pace))
		e := event{at: at, kind: pick(d, kinds...), id: d.server(p.voters + p.standbys), other: d.server(p.voters + p.standbys), withOther: true}
		p.events, p.faultsEnd = append(p.events, e), at+takes[e.kind]+time.Millisecond
	}
	for i := range p.events {
		p.events[i].lasts = p.faultsEnd - p.events[i].at
	}
	return p
}

func (p schedule) String() string {
	return fmt.Sprintf("seed %d, %s: %d voters, %d standbys, zoned %t, hasty %t, compacts %t, audited %t, a write every %s after %s",
		p.seed, p.family, p.voters, p.standbys, p.zoned, p.hasty, p.compacts, p.audited, p.writeEvery, p.idle)
}
