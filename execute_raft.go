package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/contact"
	"github.com/autopilot/autopilot/internal/raftops"
)

// A submitter is the executor's side toward raft. What takes a context waits, and runs off the loop.
type submitter struct {
	raft     Raft
	term     uint64
	runCtx   context.Context // of Run: a transfer outlasts the term
	contacts *contact.Table
	memory   *memory
	disk     DiskMonitor
	silent   *atomic.Bool
}

// commands has what raft is told for each step that changes its configuration.
var commands = map[Action]raft.ConfigurationChangeCommand{
	ActionAdd:       raft.AddNonvoter,
	ActionReaddress: raft.AddNonvoter,
	ActionPromote:   raft.AddVoter,
	ActionDemote:    raft.DemoteVoter,
	ActionRemove:    raft.RemoveServer,
}

func (s submitter) leads() bool { return raftops.Leads(s.raft, s.term) }

func (s submitter) triggerHeartbeats() { raftops.TriggerHeartbeats(s.raft.VerifyLeader) }

func (s submitter) configurationIndex(ctx context.Context) (uint64, error) {
	ctx, cancel := call.WithTimeout(ctx)
	defer cancel()
	return raftops.ConfigurationIndex(ctx, s.raft)
}

func (s submitter) provesByConfiguration() bool { return raftops.LacksBarriers(s.raft) }

// writeBarrier may wait for good, as raft answers only once the FSM has the entry.
func (s submitter) writeBarrier(ctx context.Context) error {
	return raftops.Await(ctx, func() raft.Future { return s.raft.Barrier(0) })
}

// rewriteConfiguration commits the configuration at index once more, and returns its new index.
func (s submitter) rewriteConfiguration(ctx context.Context, index uint64) (uint64, error) {
	ctx, cancel := call.WithTimeout(ctx)
	defer cancel()
	return raftops.Commit(ctx, s.raft, raftops.Change{Command: raft.RemoveServer}, index)
}

// keepSilent has the monitor send nothing until another leads, or has had the time to be elected.
func (s submitter) keepSilent(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, raftops.TimeToElect(s.raft))
	defer cancel()
	s.silent.Store(true)
	defer s.silent.Store(false)
	s.disk.Silence(ctx)
	<-ctx.Done()
}

// targetsOf returns the server of each step, at the address that it is to have.
func targetsOf(s *State, steps []Step) []contact.Endpoint {
	targets := make([]contact.Endpoint, len(steps))
	for i, step := range steps {
		targets[i] = contact.Endpoint{ID: step.ID, Address: cmp.Or(step.Address, s.find(step.ID).RaftAddress)}
	}
	return targets
}

// submit makes the steps on the configuration at index, sets their Times, and returns how many it
// made. It runs them back to back, with no call to the application or the logger between them: half
// a swap leaves three voters with no failure to spare.
func (s submitter) submit(ctx context.Context, steps []Step, targets []contact.Endpoint, index uint64) (done int, err error) {
	for i, to := range targets {
		switch action := steps[i].Action; {
		case action == ActionTransfer:
			err = s.transfer(to)
		case i > 0 && !s.responsive(to):
			return i, nil // the first half took so long that the newcomer is gone
		default:
			index, err = s.commit(ctx, action, to, index)
		}
		if errors.Is(err, raft.ErrLeadershipLost) || ctx.Err() != nil && errors.Is(err, ctx.Err()) {
			err = errOutcomeUnknown
		}
		if err != nil {
			return i, fmt.Errorf("%s %q: %w", steps[i].Action, to.ID, err)
		}
		steps[i].Time = time.Now()
	}
	return len(steps), nil
}

var errOutcomeUnknown = fmt.Errorf("this server stopped leading before the change was confirmed; ask the leader whether it was made: %w",
	raft.ErrLeadershipLost)

func (s submitter) responsive(to contact.Endpoint) bool {
	_, verdict := s.contacts.Latest(to, time.Now())
	return verdict == contact.Responsive
}

func (s submitter) commit(ctx context.Context, action Action, to contact.Endpoint, index uint64) (uint64, error) {
	command, known := commands[action]
	if !known {
		return 0, errors.New("raft has no command for it") // and the zero command would give a vote
	}
	ctx, cancel := call.WithTimeout(ctx)
	defer cancel()
	if action == ActionPromote {
		// Raft sends the entry before it counts the new voter, and drops an acknowledgement that comes in
		// between. If the majority needs that one, the change commits only with the next entry.
		defer time.AfterFunc(time.Second, func() { _ = s.writeBarrier(ctx) }).Stop()
	}
	return raftops.Commit(ctx, s.raft, raftops.Change{Command: command, ID: to.ID, Address: to.Address}, index)
}

func (s submitter) transfer(to contact.Endpoint) error {
	ctx, cancel := call.WithTimeout(s.runCtx)
	defer cancel()
	err := raftops.Transfer(ctx, s.raft, s.term, to.ID, to.Address)
	s.memory.transferred(to.ID, err)
	return err
}
