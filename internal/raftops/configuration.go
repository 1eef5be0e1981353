package raftops

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

// Configurer is the part of *raft.Raft that reads and changes its configuration.
type Configurer interface {
	GetConfiguration() raft.ConfigurationFuture
	AddVoter(raft.ServerID, raft.ServerAddress, uint64, time.Duration) raft.IndexFuture
	AddNonvoter(raft.ServerID, raft.ServerAddress, uint64, time.Duration) raft.IndexFuture
	DemoteVoter(raft.ServerID, uint64, time.Duration) raft.IndexFuture
	RemoveServer(raft.ServerID, uint64, time.Duration) raft.IndexFuture
}

// Members returns the latest configuration, committed or not. Raft answers that at once, and never
// with an error. The slice must not be changed.
func Members(r Configurer) []raft.Server { return r.GetConfiguration().Configuration().Servers }

// SameMembers is quick in the usual case, where raft hands out the very slice that it did before.
func SameMembers(a, b []raft.Server) bool {
	return len(a) == len(b) && len(a) > 0 && &a[0] == &b[0] || slices.Equal(a, b)
}

// Voters returns the IDs of the members that vote, in the order given.
func Voters(members []raft.Server) (ids []raft.ServerID) {
	for _, m := range members {
		if m.Suffrage == raft.Voter {
			ids = append(ids, m.ID)
		}
	}
	return ids
}

// questionTimeout lets the loop of a leader with a slow disk make several writes before it takes the question.
const questionTimeout = 5 * time.Second

// ConfigurationIndex returns the index of the latest configuration, once that is committed.
// GetConfiguration always reports 0, which as a prevIndex turns compare-and-set off. A change with
// an impossible prevIndex writes nothing, and its error has the index.
func ConfigurationIndex(ctx context.Context, r Configurer) (uint64, error) {
	err := Await(ctx, func() raft.Future { return askIndex(r, questionTimeout) })
	if index := latestIndex(err); index > 0 {
		return index, nil
	}
	if errors.Is(err, raft.ErrEnqueueTimeout) {
		return 0, fmt.Errorf("an earlier change has not been committed yet: %w", err)
	}
	return 0, fmt.Errorf("learning the index of raft's configuration: %w", err)
}

func askIndex(r Configurer, timeout time.Duration) raft.Future {
	return r.RemoveServer("", math.MaxUint64, timeout)
}

// Outdated reports whether err is, or wraps, the refusal of a change that names an earlier configuration.
func Outdated(err error) bool { return latestIndex(err) > 0 }

// latestIndex returns the index in such a refusal, or 0. Raft has no type for it.
func latestIndex(err error) uint64 {
	for ; err != nil; err = errors.Unwrap(err) {
		var since, latest uint64
		if _, mismatch := fmt.Sscanf(err.Error(), "configuration changed since %d (latest is %d)", &since, &latest); mismatch == nil {
			return latest
		}
	}
	return 0
}

// A Change is one change to the configuration.
type Change struct {
	// Command is raft.AddNonvoter, AddVoter, DemoteVoter or RemoveServer. On a member, voter or not,
	// AddNonvoter changes only the address. RemoveServer of no member commits an entry that changes nothing.
	Command raft.ConfigurationChangeCommand
	ID      raft.ServerID
	Address raft.ServerAddress
}

// Commit makes a change if the configuration is still the one at prevIndex, and returns the index of
// the new one once that is committed. Unlike raft's own answer, it does not wait for the FSM.
func Commit(ctx context.Context, r Configurer, c Change, prevIndex uint64) (uint64, error) {
	ctx, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	var (
		future    raft.IndexFuture
		committed atomic.Uint64
	)
	err := Await(ctx, func() raft.Future {
		want := c.appliedTo(Members(r))
		future = c.submit(r, prevIndex)
		go func() {
			defer stopWaiting()
			committed.Store(awaitMembers(ctx, r, want, prevIndex))
		}()
		return future
	})
	if err == nil {
		return future.Index(), nil
	}
	if index := committed.Load(); index > 0 {
		return index, nil
	}
	return 0, err
}

// Recommit commits the configuration at prevIndex once more, and returns its new index. Unlike a barrier,
// that shows in statistics that count only what an FSM has applied.
func Recommit(ctx context.Context, r Configurer, prevIndex uint64) (uint64, error) {
	return Commit(ctx, r, Change{Command: raft.RemoveServer}, prevIndex)
}

// awaitMembers returns the index of a committed configuration after prevIndex that has these
// members, or 0 if ctx ends first.
func awaitMembers(ctx context.Context, r Configurer, want []raft.Server, prevIndex uint64) uint64 {
	for signal.Sleep(ctx, 10*time.Millisecond) {
		if index, _ := ConfigurationIndex(ctx, r); index > prevIndex && slices.Equal(Members(r), want) {
			return index
		}
	}
	return 0
}

func (c Change) submit(r Configurer, prevIndex uint64) raft.IndexFuture {
	switch c.Command {
	case raft.AddVoter:
		return r.AddVoter(c.ID, c.Address, prevIndex, enqueueTimeout)
	case raft.DemoteVoter:
		return r.DemoteVoter(c.ID, prevIndex, enqueueTimeout)
	case raft.RemoveServer:
		return r.RemoveServer(c.ID, prevIndex, enqueueTimeout)
	default:
		return r.AddNonvoter(c.ID, c.Address, prevIndex, enqueueTimeout)
	}
}

// appliedTo returns the members as the change leaves them.
func (c Change) appliedTo(members []raft.Server) []raft.Server {
	members = slices.Clone(members)
	switch i := slices.IndexFunc(members, func(m raft.Server) bool { return m.ID == c.ID }); {
	case i < 0 && c.Command == raft.RemoveServer:
	case i < 0:
		return append(members, raft.Server{Suffrage: raft.Nonvoter, ID: c.ID, Address: c.Address})
	case c.Command == raft.RemoveServer:
		return slices.Delete(members, i, i+1)
	case c.Command == raft.AddVoter:
		members[i].Suffrage = raft.Voter
	case c.Command == raft.DemoteVoter:
		members[i].Suffrage = raft.Nonvoter
	default:
		members[i].Address = c.Address
	}
	return members
}
