package safety_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// The stages of a schedule. Faults begin only in the storm, and the lasting ones end with the lull.
const (
	storm    = 15 * time.Second
	lull     = 40 * time.Second
	recovery = 5 * time.Second
)

// A schedule is all that a seed decides. It does not depend on how a run goes, so that a run with the
// autopilot paused gets the same one.
type schedule struct {
	seed uint64

	voters, standbys int
	zoned            bool
	hasty            bool // the autopilot's waits are short, so that it does much within one schedule
	compacts         bool

	writeEvery time.Duration
	idle       time.Duration // until the client begins

	events []event
}

// An event draws its details from its own source, so that one that is skipped changes no other.
type event struct {
	at, lasts time.Duration
	kind      string
	source    uint64
	aim       raft.ServerID // in place of a server that is drawn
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
	{4, "join"}, {1, "wipe"}, {2, "move"}, {2, "reuse"}, {1, "exchange"},
	{6, "drain"}, {4, "prefer"}, {4, "configure"}, {1, "pause"},
	{3, "transfer"}, {2, "hand over"}, {2, "remove"},
	{8, "distort"},
}

type dice struct{ *rand.Rand }

func newDice(seed, stream uint64) dice { return dice{rand.New(rand.NewPCG(seed, stream))} }

func pick[T any](d dice, from ...T) T { return from[d.IntN(len(from))] }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func (d dice) upTo(limit time.Duration) time.Duration { return time.Duration(d.Int64N(int64(limit))) }

func drawSchedule(seed uint64) schedule {
	d := newDice(seed, 0)
	p := pick(d, schedule{voters: 3}, schedule{voters: 5}, schedule{voters: 3, standbys: 1}, schedule{voters: 3, standbys: 2},
		schedule{voters: 5, standbys: 1}, schedule{voters: 3, standbys: 3, zoned: true})
	p.seed, p.hasty, p.compacts, p.writeEvery = seed, d.oneIn(2), d.oneIn(2), 250*time.Millisecond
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
	var at time.Duration
	for range pick(d, 3, 6, 12, 24) {
		// Faults come in bursts, some within a round trip of each other.
		at = (at + d.upTo(pick(d, 100*time.Millisecond, time.Second, storm))) % storm
		lasts := pick(d, d.upTo(time.Second), d.upTo(10*time.Second), storm+lull-at)
		p.events = append(p.events, event{at: at, lasts: lasts, kind: pick(d, kinds...), source: d.Uint64()})
	}
	slices.SortStableFunc(p.events, func(a, b event) int { return cmp.Compare(a.at, b.at) })
	return p
}

func (p schedule) String() string {
	return fmt.Sprintf("seed %d: %d voters, %d standbys, zoned %t, hasty %t, compacts %t, a write every %s after %s",
		p.seed, p.voters, p.standbys, p.zoned, p.hasty, p.compacts, p.writeEvery, p.idle)
}
