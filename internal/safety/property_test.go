package safety_test

import (
	"flag"
	"hash/fnv"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/safety"
)

func TestMain(m *testing.M) {
	// These are defaults: -rapid.seed=0 picks a new seed, and -rapid.checks runs longer.
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "1500", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	goleak.VerifyTestMain(m)
}

// mostly draws the first value more often than not, so that most clusters can do something.
func mostly[T any](t *rapid.T, label string, values ...T) T {
	return values[max(0, rapid.IntRange(-len(values), len(values)-1).Draw(t, label))]
}

func drawKind(t *rapid.T) safety.Kind {
	k := safety.Kind{
		Suffrage: rapid.SampledFrom([]autopilot.Suffrage{autopilot.Voter, autopilot.NonVoter, autopilot.NonMember}).Draw(t, "suffrage"),
		Status:   mostly(t, "status", autopilot.StatusAlive, autopilot.StatusUnknown, autopilot.StatusFailed, autopilot.StatusLeft),
		Dead:     mostly(t, "dead", false, true), Lagging: mostly(t, "lagging", false, false, true), Fresh: rapid.Bool().Draw(t, "fresh"),
		Replica: mostly(t, "replica", false, false, true), Drain: mostly(t, "drain", false, false, true),
		Zone:     rapid.SampledFrom([]string{"x", "y", "z", ""}).Draw(t, "zone"),
		Version:  rapid.SampledFrom([]string{"1", "2", "v2.0", "3", "", "junk"}).Draw(t, "version"),
		Priority: mostly(t, "priority", 0, 1, 2, -1), ListedAt: mostly(t, "address", 0, 0, 0, 1, 2, -1),
		Stalled: rarely(t, "stalled"), Backlogged: mostly(t, "backlogged", false, true), WatchesDisk: mostly(t, "watches", true, false),
		Unwatched: rarely(t, "unwatched"), Usurped: rarely(t, "usurped"),
		Retired: mostly(t, "retired", false, false, false, true), Reserved: rarely(t, "reserved"),
	}
	if k.Suffrage != autopilot.NonMember && mostly(t, "stale", false, true) {
		k.Stale, k.ListedAt = true, 0
	}
	return k
}

func drawCase(t *rapid.T) safety.Case {
	c := autopilot.DefaultConfig()
	c.MinQuorum, c.CleanupDeadServers = rapid.IntRange(1, 5).Draw(t, "MinQuorum"), mostly(t, "cleanup", true, false)
	c.TargetVoters = rapid.SampledFrom([]int{0, c.MinQuorum, c.MinQuorum + 1, c.MinQuorum + 2}).Draw(t, "TargetVoters")
	c.ZoneTag, c.UpgradeMigration = rapid.SampledFrom([]string{"", "zone"}).Draw(t, "ZoneTag"), rapid.Bool().Draw(t, "migration")
	c.StaleGrace = mostly(t, "StaleGrace", c.StaleGrace, 0, time.Second)
	c.DeadServerThreshold = mostly(t, "DeadServerThreshold", c.DeadServerThreshold, 0, time.Second)
	c.DeadReplicaThreshold = rapid.SampledFrom([]time.Duration{0, time.Second, 10 * time.Minute}).Draw(t, "DeadReplicaThreshold")

	kinds := rapid.SliceOfN(rapid.Custom(drawKind), 1, 11).Draw(t, "servers")
	leader := rapid.IntRange(0, len(kinds)-1).Draw(t, "leader")
	kinds[leader].Suffrage, kinds[leader].Dead, kinds[leader].Lagging = autopilot.Voter, false, false
	built := safety.Build(c, leader, kinds)
	built.State.Busy = rarely(t, "busy")
	if rapid.Bool().Draw(t, "identified") {
		built.Identify()
	}
	return built
}

func TestBuiltInPromoterOnRandomClusters(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) { require.NoError(t, drawCase(t).Check()) })
}

// whimsical proposes at random: any servers, strangers too, and any leader. A fickle one changes
// its mind with every change in the cluster.
type whimsical struct {
	autopilot.DefaultPromoter
	seed   uint64
	fickle bool
}

func (w whimsical) Propose(s autopilot.State) (p autopilot.Proposal) {
	mood := fnv.New64a()
	if w.fickle {
		for _, id := range append(s.With(autopilot.Voter), s.Leader) {
			_, _ = mood.Write([]byte(id))
		}
	}
	random := rand.New(rand.NewPCG(w.seed, mood.Sum64()))
	pick := func() raft.ServerID { return raft.ServerID(rune('a' + random.IntN(12))) }
	for range random.IntN(20) {
		p.Voters = append(p.Voters, pick())
	}
	if random.IntN(2) == 0 {
		p.Leader = pick()
	}
	return p
}

func TestPromoterWithARandomGoal(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := drawCase(t)
		c.Promoter = whimsical{seed: rapid.Uint64().Draw(t, "seed")}
		require.NoError(t, c.Check())
	})
}

// tiring is fickle for a number of passes and then leaves things be, so that its plan ends.
type tiring struct {
	whimsical
	passes *int
}

func (p tiring) Propose(s autopilot.State) autopilot.Proposal {
	*p.passes++
	if *p.passes > 40 {
		return autopilot.Proposal{Voters: s.With(autopilot.Voter)}
	}
	return p.whimsical.Propose(s)
}

func TestPromoterThatKeepsChangingItsMind(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := drawCase(t)
		plan, err := autopilot.Forecast(c.State, tiring{whimsical{seed: rapid.Uint64().Draw(t, "seed"), fickle: true}, new(int)}, c.Down...)
		require.NoError(t, err)
		if err := safety.NewOracle(c.State, c.Down...).Replay(plan.Steps); err != nil {
			t.Fatal(err, "\n", c.Describe(plan))
		}
	})
}
