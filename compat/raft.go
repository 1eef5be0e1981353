package autopilot

import (
	"cmp"
	"errors"
	"strconv"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/backlog"
	"github.com/autopilot/autopilot/internal/raftops"
)

// Raft is the least that New needs of a *raft.Raft. A wrapper should embed the *raft.Raft: with
// only these methods, a change of leader has to be polled for. Stats must have "term" or "last_log_term".
type Raft interface {
	State() raft.RaftState
	Stats() map[string]string
	Leader() raft.ServerAddress
	LastIndex() uint64
	GetConfiguration() raft.ConfigurationFuture

	AddNonvoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	AddVoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	DemoteVoter(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	RemoveServer(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	LeadershipTransferToServer(id raft.ServerID, address raft.ServerAddress) raft.Future
}

// asCoreRaft returns r with the methods that the core needs, and whether they had to be made up.
func asCoreRaft(r Raft) (wide core.Raft, polled bool) {
	if wide, ok := r.(core.Raft); ok {
		return wide, false
	}
	return polledRaft{r}, true
}

// gauges is what the core reads of a raft that has it, beyond core.Raft.
type gauges interface {
	backlog.Raft
	ReloadableConfig() raft.ReloadableConfig
}

func gaugesOf(r Raft) gauges {
	if g, ok := r.(gauges); ok {
		return g
	}
	return polledRaft{r}
}

// raftPoll is how often a polledRaft is looked at.
const raftPoll = 50 * time.Millisecond

// A polledRaft works out from Stats and Leader what a *raft.Raft would tell directly.
type polledRaft struct{ Raft }

func (polledRaft) RegisterObserver(*raft.Observer)   {}
func (polledRaft) DeregisterObserver(*raft.Observer) {}

// VerifyLeader only hastens heartbeats for the core, which does not look at the answer.
func (polledRaft) VerifyLeader() raft.Future { return answered{} }

// term falls back on that of the last entry. A leader begins its term by writing an entry, so on a leader
// the two differ only until that is stored, and then runCore starts the core again.
func (r polledRaft) term() (uint64, error) {
	stats := r.Stats()
	term, err := strconv.ParseUint(cmp.Or(stats["term"], stats["last_log_term"]), 10, 64)
	if err != nil {
		return 0, errors.New(`raft's Stats has no number for "term" or "last_log_term"`)
	}
	return term, nil
}

func (r polledRaft) CurrentTerm() uint64 {
	term, _ := r.term() // each reading reports the error
	return term
}

func (r polledRaft) LeaderWithID() (raft.ServerAddress, raft.ServerID) {
	address := r.Leader()
	for _, m := range r.GetConfiguration().Configuration().Servers {
		if m.Address == address {
			return address, m.ID
		}
	}
	return address, ""
}

// showsFSM reports whether Stats tells how far the FSM is. A mock's may have only the term.
func (r polledRaft) showsFSM() bool {
	stats := r.Stats()
	return stats["commit_index"] != "" && stats["applied_index"] != "" && stats["fsm_pending"] != ""
}

func (r polledRaft) AppliedIndex() uint64 { return raftops.Stat(r.Stats(), "applied_index") }
func (r polledRaft) CommitIndex() uint64  { return raftops.Stat(r.Stats(), "commit_index") }

// ReloadableConfig has raft's default timeouts, as Stats does not tell them.
func (polledRaft) ReloadableConfig() raft.ReloadableConfig {
	c := raft.DefaultConfig()
	return raft.ReloadableConfig{HeartbeatTimeout: c.HeartbeatTimeout, ElectionTimeout: c.ElectionTimeout}
}

// Barrier waits until the FSM has taken every entry that the log has now.
func (r polledRaft) Barrier(timeout time.Duration) raft.Future {
	if !r.showsFSM() {
		return r.RemoveServer("", 0, timeout) // changes nothing, and is answered once the FSM has it
	}
	last := r.LastIndex()
	for end := time.Now().Add(timeout); time.Now().Before(end); time.Sleep(raftPoll / 10) {
		if stats := r.Stats(); raftops.Stat(stats, "applied_index") >= last && raftops.Stat(stats, "fsm_pending") == 0 {
			return answered{}
		}
	}
	return answered{raft.ErrEnqueueTimeout}
}

type answered struct{ err error }

func (f answered) Error() error { return f.err }

// raftForCore hides gauges that have no figures from a monitor, which would have its server replay for ever.
func (a *Autopilot) raftForCore() core.Raft {
	if polled, ok := a.raft.(polledRaft); ok && a.monitor != nil && !polled.showsFSM() {
		return ungaugedRaft{polled}
	}
	return coreRaft{a.raft, a.gauges, &a.sampler, a.polled}
}

type ungaugedRaft struct{ core.Raft }

func (ungaugedRaft) LacksBarriers() bool { return true }

// A coreRaft is the raft that the core usually gets.
type coreRaft struct {
	core.Raft
	gauges
	sampler *sampler
	polled  bool
}

// LacksBarriers has the core prove a step by committing the configuration once more. A polledRaft can
// write no barrier, and statistics that count what an FSM has applied never show one.
func (r coreRaft) LacksBarriers() bool {
	s := r.sampler.sample.Load()
	return r.polled || s != nil && s.behindCommit
}

// VerifyLeader passes on the core's call for fresh replies, which it makes before a step that relies
// on them. The step would otherwise wait for the next update.
func (r coreRaft) VerifyLeader() raft.Future {
	r.sampler.sampleForStep(r.LastIndex())
	return r.Raft.VerifyLeader()
}
