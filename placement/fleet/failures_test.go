package fleet_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/placement/fleet"
)

// A logbook keeps what the Controllers log.
type logbook struct {
	sync.Mutex
	text strings.Builder
}

func (l *logbook) logger() hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Output: &l.text, Mutex: l})
}

func (l *logbook) String() string {
	l.Lock()
	defer l.Unlock()
	return l.text.String()
}

func (r *rig) failCreations(fail func(write) bool) {
	r.inject(func(_ context.Context, w write, deliver func() error) error {
		if (w.kind == "create" || w.kind == "bootstrap") && fail(w) {
			return errInjected
		}
		return deliver()
	})
}

func TestCreationsThatKeepFailingGoToAnotherHost(t *testing.T) {
	var log logbook
	virtual(t, fleet.Options{MaxMovesPerHost: 1, Logger: log.logger()}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(6, threeZones)
		r.settle()
		r.keepQuorums()
		r.failCreations(func(w write) bool { return w.host == "a2" })
		creations := r.since("create")
		r.SetHost(draining("a1"))
		r.SetHost(host("a2"))
		r.SetHost(host("a3"))
		r.settle()
		assert.Equal(t, map[string]int{"a1": 0, "a2": 0, "a3": 6, "b1": 6, "c1": 6}, r.load())

		tried := map[string]bool{}
		for _, w := range creations() {
			if w.host == "a2" {
				tried[w.Shard] = true
			}
		}
		assert.Len(t, tried, 2, "the others learn from the first")
		assert.Regexp(t, `failed there, the latter so: creating replica "a2-r\d+" failed: the disk is full$`, r.wait(fleet.Progress.Settled).Avoided["a2"])
		assert.Regexp(t, `reason="creating replica \\"a2-r\d+\\" failed: the disk is full" .*id=a2-r\d+ .*leaving=true`, log.String())

		// A host that has been down may have been mended.
		r.inject(nil)
		r.SetHost(down("a2"))
		time.Sleep(2 * time.Second)
		r.SetHost(host("a2"))
		r.settle()
		assert.Equal(t, 3, r.load()["a2"])
	})
}

func TestShardThatFailsEverywhereKeepsWhatItHasAndBlamesNoHost(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		r.keepQuorums()
		r.failCreations(func(write) bool { return true })
		creations, deletions := r.since("create"), r.since("delete")
		r.SetHost(draining("a1"))
		r.SetHost(host("a2"))
		r.SetHost(host("a3"))
		p := r.wait(held(fleet.RuleUnreplaceable))
		assert.Regexp(t, `^replica "a3-r\d+" has failed, and stays for want of a free host on which the shard has not`, p.Holds[1].Reason)
		assert.Empty(t, p.Avoided)
		assert.Len(t, creations(), 10)

		rosters := r.since("roster")
		time.Sleep(30 * time.Second)
		assert.Empty(t, rosters())
		assert.Empty(t, deletions())
		assert.True(t, r.votes("a1")())

		r.inject(nil)
		r.settle()
		assert.Equal(t, map[string]string{"a3": "member", "b1": "member", "c1": "member"}, r.groups("s0"))
	})
}

func TestFounderThatCannotBeCreatedIsReplaced(t *testing.T) {
	virtual(t, fleet.Options{}, "a1 a2 b1 c1", func(t *testing.T, r *rig) {
		r.failCreations(func(w write) bool { return w.host == "a1" })
		r.add(1, threeZones)
		r.settle()
		assert.Equal(t, map[string]string{"a2": "member", "b1": "member", "c1": "member"}, r.groups("s0"))
	})
}

func TestUnhealthyReplicaGoesOnlyOnceAnotherHasTakenOver(t *testing.T) {
	for _, group := range []string{"member", "read"} {
		t.Run(group, func(t *testing.T) {
			options := fleet.Options{DownWait: 10 * time.Second, QuietInterval: 2 * time.Second}
			virtual(t, options, "a1 b1 c1 c2", func(t *testing.T, r *rig) {
				r.add(1, map[string]string{"placement:member": "3", "placement:replica:read": "1"})
				r.settle()
				r.keepQuorums()
				replicas := r.Roster("s0").Replicas
				sick := replicas[slices.IndexFunc(replicas, func(r fleet.Replica) bool { return r.Group == group })].Host
				writes := r.since("roster", "create", "delete")

				// No host is free, so it stays. Once it has recovered, it stays though one is.
				r.Crash(sick, "s0")
				r.wait(held(fleet.RuleUnreplaceable))
				r.Power(sick, true)
				r.settle()
				r.SetHost(host("d1"))
				r.settle()

				// The wait begins anew.
				r.Crash(sick, "s0")
				time.Sleep(options.DownWait)
				assert.Empty(t, writes())

				r.failCreations(func(write) bool { return true })
				deletions := r.since("delete")
				r.wait(held(fleet.RuleRetry))
				leader := r.Control.Leader().ID
				r.Control.Restart(leader)
				r.runController(leader)
				time.Sleep(5 * time.Second)
				assert.Empty(t, deletions())

				r.inject(nil)
				r.settle()
				assert.Equal(t, group, r.groups("s0")["d1"])
				assert.Zero(t, r.load()[sick])
			})
		})
	}
}

func TestReplicasThatFailOnEachOthersOnlySpareHostAreReplaced(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 5 * time.Second, QuietInterval: time.Second}, "a1 a2 b1 c1", func(t *testing.T, r *rig) {
		r.add(4, threeZones)
		r.settle()
		r.keepQuorums()
		before := r.Loads()[:2]
		for _, l := range before {
			for shard := range l.Replicas {
				r.Crash(l.Host, shard)
			}
		}
		r.settle()
		for i, l := range r.Loads()[:2] {
			for shard := range l.Replicas {
				assert.NotContains(t, before[i].Replicas, shard)
			}
		}
	})
}

func TestReplicaThatLoadsASnapshotIsNotReplaced(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 3 * time.Second, QuietInterval: time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.add(1, threeZones)
		r.settle()
		r.SetHost(host("a2"))
		writes := r.since("roster")
		r.distortStates(func(s *autopilot.State) {
			if len(s.Servers) > 0 {
				srv := &s.Servers[0]
				srv.Healthy, srv.Responsive, srv.Loading, srv.Reason = false, false, true, "it is loading a snapshot"
			}
		})
		time.Sleep(10 * time.Second)
		assert.Equal(t, `replica "a1-r1" is not healthy: it is loading a snapshot; it is not replaced while it catches up`, r.wait(held(fleet.RuleUnhealthy)).Holds[0].Reason)
		assert.Empty(t, writes())
	})
}

func TestMisspeltFilterDeletesNothingButWhatIsLost(t *testing.T) {
	virtual(t, fleet.Options{DownWait: 2 * time.Second}, "a1 b1 c1", func(t *testing.T, r *rig) {
		r.SetHost(compute("x1", false))
		r.add(1, covering)
		r.settle()
		writes := r.since()
		r.SetShard("s0", with(covering, "placement:cover", "compuet"))
		p := r.wait(func(p fleet.Progress) bool { return len(p.Unplaced) > 0 })
		assert.Equal(t, `impossible: no host matches "compuet", so the group keeps what it has`, p.Unplaced[0].Reason)
		assert.Empty(t, writes())

		r.Unlist("x1")
		r.wait(fleet.Progress.Settled)
		assert.Len(t, r.groups("s0"), 3)
	})
}
