package safety_test

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
)

// An excuse is a stated limit, for which the judge lets a loss pass. It grants one only by its own record, and
// only for as long as that shows the cause.
type excuse string

const (
	none excuse = ""

	// For a schedule that is repeatably worse than paused.
	askedFor   excuse = "the operator asked for the smaller or even cluster"
	afterProof excuse = "a fault hit a server after it had stored its proof"
	// Only in the families whose events depend on the cluster's state.
	otherFaults excuse = "the twin lost other disks or addresses"

	// An outage of raft's own, for which there is no cure.
	partlyCutOff excuse = "the leader is cut off from a part of the majority, and keeps the rest from voting"

	// For a sound majority that does not write.
	changeUnheard  excuse = "the last change of votes has not reached enough of the majority"
	operatorPaused excuse = "an operator has paused the autopilot"
	gaveWayBefore  excuse = "the leader has given way once already"
	slowAndStuck   excuse = "the leader's disk is slow too, so its FSM shows late and each attempt is slow"
	listDisowns    excuse = "the list disowns every voter that the leader could give way to"
	displacedVoter excuse = "a voter was destroyed or moved"

	// For a verdict.
	largeBatches excuse = "a leader with a slow disk sends its entries in a few large batches"

	// For a step.
	followersParted excuse = "the leader's FSM is stuck, and a link between the others is cut, which no leader can see"
	loserBehind     excuse = "the voter that went was absent or behind, and one that stayed had a stuck FSM"
	byHandOver      excuse = "HandOver settled for it"
)

// The kinds of loss.
const (
	worseThanPaused = "repeatably worse than paused"
	noWrite         = "no write for 30 s with a sound majority"
	lostForGood     = "quorum lost for good"
	weakStep        = "a step left no working majority"
	lateVerdict     = "a stuck FSM showed late"
	stuckSuccessor  = "leadership went to a stuck FSM"
)

// A loss is counted once for each schedule that has it.
type loss struct {
	kind   string
	excuse excuse
}

// ceilings has in how many of 10,000 schedules each loss may be excused: about twice as many as it was
// measured in. One that is not named here may be in rareLosses.
var ceilings = map[loss]int{
	{worseThanPaused, askedFor}:   60,
	{worseThanPaused, afterProof}: 140,
	{weakStep, afterProof}:        100,
	{stuckSuccessor, byHandOver}:  25,
	{noWrite, operatorPaused}:     30,
}

const rareLosses = 20

// A report sums up the schedules of one run of a test.
type report struct {
	mu       sync.Mutex
	counts   map[string]int
	losses   map[loss]map[uint64]bool // the seeds that have each
	outcomes []outcome
}

// newReport returns one that is printed, and held to the ceilings, when the test ends.
func newReport(t *testing.T) *report {
	r := &report{counts: map[string]int{}, losses: map[loss]map[uint64]bool{}}
	t.Cleanup(func() {
		t.Log("\n", r)
		for l, seeds := range r.losses {
			// The room for chance matters in a short run, where one schedule is already above the ceiling.
			share := float64(len(r.outcomes)*cmp.Or(ceilings[l], rareLosses)) / 10000
			if most := 2 + int(share+3*math.Sqrt(share)); len(seeds) > most {
				t.Errorf("%s: %d schedules are excused as %s, and at most %d may be", l.kind, len(seeds), l.excuse, most)
			}
		}
	})
	return r
}

// An outcome has a schedule's seconds without writes, with the autopilot at work and paused.
type outcome struct {
	seed            uint64
	working, paused outage
}

func (o outcome) String() string {
	return fmt.Sprintf("seed %d: %d s without writes (%d with a working majority); when paused, %d s (%d)",
		o.seed, len(o.working.seconds), o.working.withMajority, len(o.paused.seconds), o.paused.withMajority)
}

// count does nothing on a nil report, which is that of a rerun.
func (r *report) count(what string, n int) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.counts[what] += n
	}
}

func (r *report) excuse(l loss, seed uint64) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.losses[l] == nil {
			r.losses[l] = map[uint64]bool{}
		}
		r.losses[l][seed] = true
	}
}

func (r *report) add(o outcome) {
	r.count("schedules", 1)
	r.count("seconds without writes", len(o.working.seconds))
	r.count("seconds without writes, when paused", len(o.paused.seconds))
	r.count("seconds without writes with a working majority", o.working.withMajority)
	r.count("seconds without writes with a working majority, when paused", o.paused.withMajority)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outcomes = append(r.outcomes, o)
}

func (r *report) String() string {
	var b strings.Builder
	counts := maps.Clone(r.counts)
	for l, seeds := range r.losses {
		counts[fmt.Sprintf("excused: %s: %s", l.kind, l.excuse)] = len(seeds)
	}
	for _, what := range slices.Sorted(maps.Keys(counts)) {
		fmt.Fprintf(&b, "%9d  %s\n", counts[what], what)
	}
	return b.String()
}
