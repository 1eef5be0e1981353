package monitor_test

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/link"
	"github.com/autopilot/autopilot/monitor"
)

type monotonic struct{ raft.LogStore }

func (monotonic) IsMonotonic() bool { return true }

func TestWatchDisk(t *testing.T) {
	store := raft.NewInmemStore()
	wrap := func() *monitor.Monitor { return monitor.Wrap(inMemory()(t)) }
	_, err := wrap().WatchDisk(store, nil)
	require.ErrorContains(t, err, "needs both")

	m := wrap()
	logs, err := m.WatchDisk(store, store)
	require.NoError(t, err)
	require.NoError(t, logs.StoreLogs(entries(1, 1, 3)))
	require.NoError(t, store.GetLog(3, new(raft.Log)))
	assert.False(t, logs.(raft.MonotonicLogStore).IsMonotonic())
	_, err = m.WatchDisk(store, store)
	require.ErrorContains(t, err, "called already")

	logs, err = wrap().WatchDisk(monotonic{store}, store)
	require.NoError(t, err)
	assert.True(t, logs.(raft.MonotonicLogStore).IsMonotonic())
}

// A countingStore counts the disk checks, and can fail those to its log.
type countingStore struct {
	*raft.InmemStore
	sets atomic.Int32
	full atomic.Bool
}

func (s *countingStore) Set(key, value []byte) error {
	if string(key) == "autopilot-disk-check" {
		s.sets.Add(1)
	}
	return s.InmemStore.Set(key, value)
}

func (s *countingStore) StoreLogs(logs []*raft.Log) error {
	if s.full.Load() {
		return errors.New("full")
	}
	return s.InmemStore.StoreLogs(logs)
}

// watchedFollower starts b on a socket, as the README has it.
func watchedFollower(t *testing.T) (*monitor.Monitor, *countingStore) {
	m, store := monitor.Wrap(tcp(t)), &countingStore{InmemStore: raft.NewInmemStore()}
	logs, err := m.WatchDisk(store, store)
	require.NoError(t, err)
	startRaftOn(t, "b", m.Transport(), logs, store, new(raft.MockFSM))
	return m, store
}

func TestDiskCheckPassesOnlyWhereTheLogCanBeWritten(t *testing.T) {
	b, store := watchedFollower(t)
	l := newLeader(t, tcp(t), b.Transport().LocalAddr())
	l.heartbeat()
	assert.Zero(t, store.sets.Load(), "nothing is written unasked")

	passes := func() bool {
		l.link.AskForDiskChecks(0)
		l.link.AskForDiskChecks(time.Hour)
		assert.False(t, l.heartbeat().Backlogged, "the bit is the answer, and no backlog")
		return l.link.DiskWorks("b", time.Now())
	}
	eventually(t, passes)
	assert.EqualValues(t, 1, store.sets.Load())

	store.full.Store(true)
	l.send(0, entries(5, 1, 1))
	assert.False(t, passes())
}

func TestHeartbeatsTellOfABacklog(t *testing.T) {
	b, _ := watchedFollower(t)
	l := newLeader(t, tcp(t), b.Transport().LocalAddr())
	var backlogged atomic.Bool
	link.Of(b).SetGauge(backlogged.Load)
	assert.False(t, l.heartbeat().Backlogged)
	backlogged.Store(true)
	assert.True(t, l.heartbeat().Backlogged)
	backlogged.Store(false)
	assert.False(t, l.heartbeat().BacklogKnown, "only a leader with a backlog asks")

	l.link.SetGauge(func() bool { return true })
	s := l.heartbeat()
	assert.True(t, s.BacklogKnown)
	assert.False(t, s.Backlogged)
}

// That is how a server of an earlier release answers.
func TestPlainRaftTakesAQuestionForAHeartbeatAndSaysNo(t *testing.T) {
	trans := tcp(t)
	b := startRaft(t, "b", trans, raft.NewInmemStore(), new(raft.MockFSM))
	l := newLeader(t, tcp(t), trans.LocalAddr())
	l.link.SetGauge(func() bool { return true })
	assert.False(t, l.heartbeat().BacklogKnown)
	l.link.AskForDiskChecks(time.Hour)
	l.heartbeat()
	assert.False(t, l.link.DiskWorks("b", time.Now()))

	address, id := b.LeaderWithID()
	assert.Equal(t, l.trans.LocalAddr(), address)
	assert.Equal(t, raft.ServerID("a"), id)
}
