package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/internal/signal"
)

// The keys of node's state.
const (
	configKey = "config"
	joinsKey  = "joins"
)

// A valueStore is one value of node's state. It is a joins.Store.
type valueStore struct {
	node *Node
	key  string
}

func (s valueStore) Load(context.Context) ([]byte, uint64, error) {
	v := s.node.fsm.state.Load().Values[s.key]
	return v.JSON, v.Index, nil
}

func (s valueStore) CompareAndSet(ctx context.Context, text []byte, index uint64) (bool, error) {
	if err := s.node.checkEntryIsSafe(ctx); err != nil {
		return false, err
	}
	return s.node.apply(ctx, entry{Op: opSet, Key: s.key, value: value{text, index}})
}

// configStore is an autopilot.ConfigStore in node's state.
type configStore struct{ values valueStore }

func (s configStore) Load(ctx context.Context) (autopilot.Config, uint64, error) {
	text, index, _ := s.values.Load(ctx)
	o := &s.values.node.options
	switch {
	case index == 0 && o.Config == nil:
		c, err := o.Delegate.Config(ctx)
		return c, 0, err
	case index == 0:
		text, _ = json.Marshal(o.Config) // for a copy that shares no list
	}
	c, err := decodeConfig(text)
	return c, index, err
}

func decodeConfig(text []byte) (autopilot.Config, error) {
	c := autopilot.DefaultConfig()
	err := json.Unmarshal(text, &c)
	return c, err
}

func (s configStore) CompareAndSet(ctx context.Context, c autopilot.Config, index uint64) (bool, error) {
	text, err := json.Marshal(c)
	if err != nil {
		return false, err
	}
	return s.values.CompareAndSet(ctx, text, index)
}

// apply commits one of node's own entries on the leader, and reports whether it took effect.
func (n *Node) apply(ctx context.Context, e entry) (bool, error) {
	e.Format = format
	data, err := json.Marshal(e)
	if err != nil {
		return false, err
	}
	future := n.raft.ApplyLog(raft.Log{Data: data, Extensions: []byte(entryMark)}, time.Second)
	if err := Await(ctx, future); err != nil {
		return false, err
	}
	return future.Response() == true, nil
}

// Await returns the error of one of raft's futures, or ctx's if that ends first. Raft's own timeouts bound only
// the wait for it to take a request, and a future may stay unanswered for good.
func Await(ctx context.Context, future raft.Future) error {
	return raftops.Await(ctx, func() raft.Future { return future })
}

// adopted reports whether node's first entry has been applied, which shows that every member runs node.
func (n *Node) adopted() bool { return !n.fsm.state.Load().isEmpty() }

// A waitingError names the members that may not run node. They would take one of its entries for the application's.
type waitingError struct{ members []raft.ServerID }

func (e waitingError) Error() string {
	return fmt.Sprintf("node writes no entry of its own until every member is seen to run node, and waits for %s; upgrade, start or remove them",
		quorum.List(e.members))
}

// Unwrap has the operator API answer that nothing has changed, and that the request may be repeated.
func (waitingError) Unwrap() error { return autopilot.ErrNotReady }

// checkEntryIsSafe returns an error unless every member is known to run node.
func (n *Node) checkEntryIsSafe(ctx context.Context) error {
	if n.adopted() {
		return nil
	}
	members := n.pilot.Members()
	runs := make([]bool, len(members))
	var asking sync.WaitGroup
	for i, m := range members {
		asking.Go(func() {
			s, err := n.standingOf(ctx, m.ID)
			runs[i] = err == nil && s.Format >= format
		})
	}
	asking.Wait()
	var missing []raft.ServerID
	for i, m := range members {
		if !runs[i] {
			missing = append(missing, m.ID)
		}
	}
	switch {
	case len(missing) > 0:
		return waitingError{missing}
	case !slices.Equal(members, n.pilot.Members()):
		return n.checkEntryIsSafe(ctx)
	}
	return nil
}

// storeFirstConfig writes node's first entry as soon as this server leads and every member runs node.
func (n *Node) storeFirstConfig(ctx context.Context) {
	for pause, logged := time.Duration(0), ""; signal.Sleep(ctx, pause); {
		if n.fsm.state.Load().Values[configKey].Index > 0 {
			return
		}
		pause = 20 * time.Millisecond
		if n.raft.State() != raft.Leader {
			continue
		}
		first, index, err := n.store.Load(ctx)
		if err == nil {
			err = first.Validate()
		}
		if err == nil && index == 0 {
			_, err = n.store.CompareAndSet(ctx, first, 0) // which fails if the FSM had yet to replay an earlier one
		}
		if err == nil || ctx.Err() != nil {
			continue
		}
		pause = 250 * time.Millisecond
		if err.Error() != logged && !errors.Is(err, raft.ErrNotLeader) {
			logged = err.Error()
			n.log.Warn("the Config cannot be stored or changed yet", "reason", err)
		}
	}
}
