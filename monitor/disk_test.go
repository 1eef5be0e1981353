package monitor_test

import (
	"bytes"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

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
		l.monitor.CheckDisks(0)
		l.monitor.CheckDisks(time.Hour)
		s := l.heartbeat()
		assert.False(t, s.Backlogged, "the bit is the answer, and no backlog")
		return s.DiskWorks
	}
	eventually(t, passes)
	assert.EqualValues(t, 1, store.sets.Load())

	store.full.Store(true)
	l.send(0, entries(5, 1, 1))
	assert.False(t, passes())
}

func TestHeartbeatsTellOfABacklog(t *testing.T) {
	b, _ := watchedFollower(t)
	l, local := newLeader(t, tcp(t), b.Transport().LocalAddr()), attach(t, b)
	assert.False(t, l.heartbeat().BacklogKnown)
	local.gauged.Store(true)
	for _, backlogged := range []bool{false, true, false} {
		local.backlogged.Store(backlogged)
		s := l.heartbeat()
		assert.Equal(t, backlogged, s.Backlogged)
		assert.True(t, s.BacklogKnown)
	}
}

// noteless drops the note from each reply. That leaves the one bit, as between this release and the last.
type noteless struct{ raft.Transport }

func (n noteless) AppendEntries(id raft.ServerID, to raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	err := n.Transport.AppendEntries(id, to, req, resp)
	resp.Addr, _, _ = bytes.Cut(resp.Addr, []byte("\n"))
	return err
}

func TestBitOfTheLastReleaseHasThreeMeanings(t *testing.T) {
	b, _ := watchedFollower(t)
	l, local := newLeader(t, noteless{tcp(t)}, b.Transport().LocalAddr()), attach(t, b)
	local.gauged.Store(true)
	assert.False(t, l.heartbeat().Backlogged)
	local.backlogged.Store(true)
	assert.True(t, l.heartbeat().Backlogged)
	local.backlogged.Store(false)
	assert.False(t, l.heartbeat().BacklogKnown, "only a leader with a backlog asks")

	l.local.backlogged.Store(true)
	s := l.heartbeat()
	assert.True(t, s.BacklogKnown)
	assert.False(t, s.Backlogged)

	l.monitor.CheckDisks(time.Hour)
	eventually(t, func() bool { s = l.heartbeat(); return s.DiskWorks })
	assert.False(t, s.Backlogged)
	assert.Empty(t, s.Unprotected)
}

func TestPlainRaftTakesAQuestionForAHeartbeatAndSaysNo(t *testing.T) {
	trans := tcp(t)
	b := startRaft(t, "b", trans, raft.NewInmemStore(), new(raft.MockFSM))
	l := newLeader(t, tcp(t), trans.LocalAddr())
	l.local.backlogged.Store(true)
	assert.False(t, l.heartbeat().BacklogKnown)
	l.monitor.CheckDisks(time.Hour)
	assert.False(t, l.heartbeat().DiskWorks)

	address, id := b.LeaderWithID()
	assert.Equal(t, l.trans.LocalAddr(), address)
	assert.Equal(t, raft.ServerID("a"), id)
}
