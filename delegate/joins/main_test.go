package joins_test

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/joins"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A store is a joins.Store in a node's FSM.
type store struct {
	raft.MockFSM
	node *cluster.Node
	w    *world

	mu     sync.Mutex
	stored command
}

type command struct {
	Value []byte
	Index uint64
}

func (s *store) Apply(log *raft.Log) any {
	s.mu.Lock()
	defer s.mu.Unlock()
	var c command
	if json.Unmarshal(log.Data, &c) != nil || c.Index != s.stored.Index {
		return false
	}
	s.stored = command{c.Value, log.Index}
	return true
}

func (s *store) Load(context.Context) ([]byte, uint64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.stored.Value, s.stored.Index, nil
}

var errRefused = errors.New("the FSM refuses it")

func (s *store) CompareAndSet(_ context.Context, value []byte, index uint64) (bool, error) {
	s.w.mu.Lock()
	s.w.writes++
	refuses := s.w.refuses
	s.w.mu.Unlock()
	if refuses {
		return false, errRefused
	}
	data, _ := json.Marshal(command{value, index})
	f := s.node.Raft.Apply(data, time.Second)
	if err := f.Error(); err != nil {
		return false, err
	}
	return f.Response() == true, nil
}

// A world is a cluster of a, b and c, whose List serves only as the ConfigStore.
type world struct {
	*cluster.Cluster
	t *testing.T

	mu      sync.Mutex
	members map[raft.ServerID]*joins.Members
	writes  int
	refuses bool
}

func virtual(t *testing.T, o cluster.Options, test func(*testing.T, *world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, members: map[raft.ServerID]*joins.Members{}}
		o.Raft = func(c *raft.Config) { c.CommitTimeout = time.Second } // fewer idle appends to simulate
		o.FSM = func(raft.ServerID) raft.FSM { return &store{w: w} }
		o.Delegate = func(n *cluster.Node, config *cluster.List) autopilot.Delegate {
			s := n.FSM.(*store)
			s.node = n
			m, err := joins.New(config, s)
			require.NoError(t, err)
			w.locked(func() { w.members[n.ID] = m })
			return m
		}
		w.Cluster = cluster.Start(t, o)
		w.State()
		test(t, w)
	})
}

func paused(c *autopilot.Config) { c.Paused = true }

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) written() (n int) {
	w.locked(func() { n = w.writes })
	return n
}

// launch starts a node, and returns its record.
func (w *world) launch(id raft.ServerID, replica bool) autopilot.Server {
	return autopilot.Server{ID: id, Address: w.Add(autopilot.Server{ID: id}).Address, ReadReplica: replica}
}

func (w *world) join(s autopilot.Server) error { return w.joinAt(w.Leader(), s) }

func (w *world) joinAt(n *cluster.Node, s autopilot.Server) error {
	var m *joins.Members
	w.locked(func() { m = w.members[n.ID] })
	return m.Join(w.t.Context(), n.Autopilot, s)
}

// after waits, and describes raft's configuration as in "abc+d": the voters, and any non-voters.
func (w *world) after(d time.Duration) string {
	time.Sleep(d)
	var voters, others string
	for _, m := range w.Leader().Autopilot.Members() {
		if m.Suffrage == raft.Voter {
			voters += string(m.ID)
		} else {
			others += string(m.ID)
		}
	}
	if others != "" {
		return voters + "+" + others
	}
	return voters
}

// newLeader restarts the leader, and sees to it that another takes over.
func (w *world) newLeader() {
	old := w.Leader().ID
	w.Kill(old)
	w.State()
	w.Restart(old)
}

func (w *world) value() string {
	value, _, err := w.Leader().FSM.(*store).Load(w.t.Context())
	require.NoError(w.t, err)
	return string(value)
}
