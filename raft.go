package autopilot

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// Raft is the part of *raft.Raft that the autopilot uses. Tests wrap it to inject faults.
type Raft interface {
	State() raft.RaftState
	CurrentTerm() uint64
	LastIndex() uint64
	LeaderWithID() (raft.ServerAddress, raft.ServerID)
	GetConfiguration() raft.ConfigurationFuture
	RegisterObserver(*raft.Observer)
	DeregisterObserver(*raft.Observer)

	Barrier(timeout time.Duration) raft.Future
	VerifyLeader() raft.Future
	AddVoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	AddNonvoter(id raft.ServerID, address raft.ServerAddress, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	DemoteVoter(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	RemoveServer(id raft.ServerID, prevIndex uint64, timeout time.Duration) raft.IndexFuture
	LeadershipTransferToServer(id raft.ServerID, address raft.ServerAddress) raft.Future
}

// enqueueTimeout bounds only the wait for raft to take a request, which is all that raft's own
// timeouts do. It is short, so that a change is not made long after it was planned.
const enqueueTimeout = time.Second

// A tenure is one term of this server as leader. Leader, follower and leader again look unchanged
// but for the term.
type tenure struct {
	term    uint64
	id      raft.ServerID
	address raft.ServerAddress
}

// currentTenure returns a NotLeaderError unless this server leads.
func currentTenure(r Raft) (tenure, error) {
	term, led := r.CurrentTerm(), r.State() == raft.Leader
	address, id := r.LeaderWithID()
	leads := r.State() == raft.Leader
	switch {
	case !led && !leads:
		return tenure{}, NotLeaderError{Leader: id, Address: address}
	case led != leads || id == "" || term != r.CurrentTerm():
		return tenure{}, NotLeaderError{} // caught in the middle of a change
	default:
		return tenure{term, id, address}, nil
	}
}

// configurationIndex returns the index of the latest configuration, once that is committed.
// GetConfiguration always reports 0, which as a prevIndex turns compare-and-set off. A change with
// an impossible prevIndex writes nothing, and its error has the index.
func configurationIndex(r Raft) (uint64, error) {
	err := r.RemoveServer("", math.MaxUint64, enqueueTimeout).Error()
	if index, ok := outdated(err); ok {
		return index, nil
	}
	if errors.Is(err, raft.ErrEnqueueTimeout) {
		return 0, fmt.Errorf("an earlier change has not been committed yet: %w", err)
	}
	return 0, fmt.Errorf("learning the index of raft's configuration: %w", err)
}

// outdated reports whether err is a failed compare-and-set, and the latest index if so.
func outdated(err error) (latest uint64, ok bool) {
	if err == nil {
		return 0, false
	}
	var since uint64
	_, scanErr := fmt.Sscanf(err.Error(), "configuration changed since %d (latest is %d)", &since, &latest)
	return latest, scanErr == nil && latest > 0
}

// change submits a step if raft's configuration is still the one at prevIndex, and waits for it to
// commit. It returns the index of the new configuration.
func change(ctx context.Context, r Raft, action Action, to endpoint, prevIndex uint64) (uint64, error) {
	return within(ctx, spawn, func(ctx context.Context) (uint64, error) {
		want := changed(r.GetConfiguration().Configuration().Servers, action, to)
		var f raft.IndexFuture
		switch action {
		case ActionPromote:
			f = r.AddVoter(to.id, to.address, prevIndex, enqueueTimeout)
		case ActionDemote:
			f = r.DemoteVoter(to.id, prevIndex, enqueueTimeout)
		case ActionRemove:
			f = r.RemoveServer(to.id, prevIndex, enqueueTimeout)
		default: // on a member, voter or not, AddNonvoter changes only the address
			f = r.AddNonvoter(to.id, to.address, prevIndex, enqueueTimeout)
		}
		answer := make(chan error, 1)
		go func() { answer <- f.Error() }()
		for {
			select {
			case err := <-answer:
				if err != nil {
					return 0, err
				}
				return f.Index(), nil
			case <-ctx.Done():
				return 0, context.Cause(ctx)
			case <-time.After(10 * time.Millisecond):
			}
			// The answer waits for the FSM too. The second half of a swap must not.
			if index, _ := configurationIndex(r); index > prevIndex && slices.Equal(r.GetConfiguration().Configuration().Servers, want) {
				return index, nil
			}
		}
	})
}

// changed returns raft's members as a step leaves them.
func changed(members []raft.Server, action Action, to endpoint) []raft.Server {
	members = slices.Clone(members)
	switch i := slices.IndexFunc(members, func(m raft.Server) bool { return m.ID == to.id }); {
	case i < 0:
		return append(members, raft.Server{Suffrage: raft.Nonvoter, ID: to.id, Address: to.address})
	case action == ActionRemove:
		return slices.Delete(members, i, i+1)
	case action == ActionPromote:
		members[i].Suffrage = raft.Voter
	case action == ActionDemote:
		members[i].Suffrage = raft.Nonvoter
	default:
		members[i].Address = to.address
	}
	return members
}

// transfer hands leadership over, and returns once it is known who leads. Raft reports success as
// soon as this server steps down, whoever wins the election that follows.
func transfer(ctx context.Context, r Raft, news *signal.Signal, from tenure, to endpoint) error {
	ctx, cancel := context.WithTimeoutCause(ctx, callTimeout, errCallTimeout)
	defer cancel()
	if _, err := await(ctx, func() (uint64, error) { return 0, r.LeadershipTransferToServer(to.id, to.address).Error() }); err != nil {
		return err
	}
	for {
		next := news.Next()
		switch _, leader := r.LeaderWithID(); {
		case leader == to.id:
			return nil
		case leader != "" && r.CurrentTerm() > from.term:
			return fmt.Errorf("%q was elected instead", leader)
		case ctx.Err() != nil:
			return fmt.Errorf("waiting for the election: %w", context.Cause(ctx))
		}
		select {
		case <-next:
		case <-ctx.Done(): // one last look, as the election may be the reason why Run was stopped
		}
	}
}

// await waits for a call to raft in a way that can be abandoned: a future stays unanswered while
// the FSM is stuck, and may do so for good after Shutdown.
func await(ctx context.Context, call func() (uint64, error)) (uint64, error) {
	return within(ctx, spawn, func(context.Context) (uint64, error) { return call() })
}

func spawn(f func()) { go f() }

// callTimeout bounds a call to the Delegate, and the wait for raft.
const callTimeout = 10 * time.Second

var errCallTimeout = errors.New("no answer within " + callTimeout.String())

// within has start run call, and gives up on it after callTimeout or when ctx ends.
func within[T any](ctx context.Context, start func(func()), call func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, callTimeout, errCallTimeout)
	defer cancel()
	type answer struct {
		value T
		err   error
	}
	done := make(chan answer, 1)
	start(func() {
		if ctx.Err() == nil {
			value, err := call(ctx)
			done <- answer{value, err}
		}
	})
	select {
	case a := <-done:
		return a.value, a.err
	case <-ctx.Done():
		var none T
		return none, context.Cause(ctx)
	}
}
