package monitor_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/monitor"
)

// A leader makes the calls that raft would, one at a time, to a real follower that it calls "b".
type leader struct {
	t *testing.T
	*reports
	monitor *monitor.Monitor
	local   *local
	trans   raft.Transport
	to      raft.ServerAddress
	term    uint64
}

func newLeader(t *testing.T, inner raft.Transport, to raft.ServerAddress) *leader {
	m := monitor.Wrap(inner)
	l := &leader{t: t, reports: new(reports), monitor: m, trans: m.Transport(), to: to, term: 5}
	l.trans.Consumer() // as raft.NewRaft would
	t.Cleanup(func() { require.NoError(t, l.trans.(raft.WithClose).Close()) })
	l.local = attach(t, m)
	watch(t, m, l.reports)
	return l
}

func (l *leader) header() raft.RPCHeader {
	return raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: []byte("a"), Addr: []byte(l.trans.LocalAddr())}
}

func (l *leader) request(prev uint64, logs []*raft.Log) *raft.AppendEntriesRequest {
	req := &raft.AppendEntriesRequest{RPCHeader: l.header(), Term: l.term, Leader: l.header().Addr, PrevLogEntry: prev, Entries: logs} //nolint:staticcheck // raft sets it too
	if prev > 0 {
		req.PrevLogTerm = 5
	}
	return req
}

// send returns the one report that a call gives.
func (l *leader) send(prev uint64, logs []*raft.Log) autopilot.Stats {
	l.t.Helper()
	require.NoError(l.t, l.trans.AppendEntries("b", l.to, l.request(prev, logs), new(raft.AppendEntriesResponse)))
	stats := l.take()
	require.Len(l.t, stats, 1)
	return stats[0]
}

func (l *leader) heartbeat() autopilot.Stats { return l.send(0, nil) }

func follower(t testing.TB, net network, id raft.ServerID, logs []*raft.Log) raft.ServerAddress {
	trans, store := net(t), raft.NewInmemStore()
	require.NoError(t, store.StoreLogs(logs))
	startRaft(t, id, trans, store, new(raft.MockFSM))
	return trans.LocalAddr()
}

func TestOnlyAnAcceptedAppendConfirmsTheLog(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		at := follower(t, net, "b", entries(5, 1, 20))
		l := newLeader(t, net(t), at)
		assert.Equal(t, autopilot.Stats{ID: "b", Address: at, Term: 5}, l.heartbeat())
		assert.EqualValues(t, 20, l.send(20, nil).LastIndex)
		assert.EqualValues(t, 25, l.send(20, entries(5, 21, 25)).LastIndex)
		assert.EqualValues(t, 25, l.heartbeat().LastIndex)

		l.term = 6
		assert.Equal(t, autopilot.Stats{ID: "b", Address: at, Term: 6}, l.heartbeat())
		l.term = 5
		require.NoError(t, l.trans.AppendEntries("b", at, l.request(0, nil), new(raft.AppendEntriesResponse)))
		assert.Empty(t, l.take(), "a call from an earlier term says nothing")
	})
}

func TestCallsAreRefusedOnlyWhileRaftRunsAndDoesNotLead(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		l := newLeader(t, net(t), follower(t, net, "b", nil))
		for state, refused := range map[raft.RaftState]bool{raft.Leader: false, raft.Follower: true, raft.Candidate: true, raft.Shutdown: false} {
			l.local.state.Store(&state)
			err := l.trans.AppendEntries("b", l.to, l.request(0, nil), new(raft.AppendEntriesResponse))
			assert.Equal(t, refused, err != nil, "%s: %v", state, err)
		}
	})
}

func TestDivergentLogIsNotCaughtUp(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		l := newLeader(t, net(t), follower(t, net, "b", entries(2, 1, 503)))
		assert.Zero(t, l.heartbeat().LastIndex)
		assert.Zero(t, l.send(25, nil).LastIndex)
		assert.EqualValues(t, 25, l.send(0, entries(5, 1, 25)).LastIndex)
	})
}

// redirected sends everything to one address, as if another process had come up at the one asked for.
type redirected struct {
	raft.Transport
	to atomic.Pointer[raft.ServerAddress]
}

func (r *redirected) AppendEntries(id raft.ServerID, _ raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	return r.Transport.AppendEntries(id, *r.to.Load(), req, resp)
}

func TestReplacedProcessLosesTheMatchIndex(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		whole, wiped, other := follower(t, net, "b", entries(5, 1, 20)), follower(t, net, "b", nil), follower(t, net, "d", entries(5, 1, 20))
		inner := &redirected{Transport: net(t)}
		l := newLeader(t, inner, whole)
		replaceBy := func(at raft.ServerAddress) {
			inner.to.Store(&whole)
			require.EqualValues(t, 20, l.send(20, nil).LastIndex)
			inner.to.Store(&at)
		}

		replaceBy(wiped)
		assert.Zero(t, l.heartbeat().LastIndex, "a heartbeat shows a wiped disk")
		replaceBy(wiped)
		assert.Zero(t, l.send(20, nil).LastIndex, "and so does a rejected append")
		replaceBy(other)
		assert.EqualError(t, l.trans.AppendEntries("b", whole, l.request(20, nil), new(raft.AppendEntriesResponse)), `asked "b", but "d" replied`)
		assert.Equal(t, []autopilot.Stats{{ID: "d"}}, l.take(), "another ID's success is not b's")
		_, err := l.trans.AppendEntriesPipeline("b", whole)
		assert.Equal(t, raft.ErrPipelineReplicationNotSupported, err)

		nowhere := raft.ServerAddress("parked/b")
		replaceBy(nowhere)
		for range 8 {
			require.Error(t, l.trans.AppendEntries("b", whole, l.request(20, nil), new(raft.AppendEntriesResponse)))
		}
		inner.to.Store(&whole)
		assert.Zero(t, l.heartbeat().LastIndex, "raft backs off for seconds before it appends again")
	})
}

func TestEachVoterCountsOnceAndNoStrangerDoes(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		b, c, stranger := follower(t, net, "b", nil), follower(t, net, "c", nil), follower(t, net, "x", nil)
		l := newLeader(t, net(t), "")
		preVote := func(id raft.ServerID, at raft.ServerAddress) error {
			req := &raft.RequestPreVoteRequest{RPCHeader: l.header(), Term: 5}
			return l.trans.(raft.WithPreVote).RequestPreVote(id, at, req, new(raft.RequestPreVoteResponse))
		}
		vote := func(id raft.ServerID, at raft.ServerAddress) error {
			return l.trans.RequestVote(id, at, &raft.RequestVoteRequest{RPCHeader: l.header(), Term: 5}, new(raft.RequestVoteResponse))
		}
		require.NoError(t, preVote("b", b))
		require.NoError(t, preVote("c", b), "voters may have exchanged addresses")
		require.EqualError(t, preVote("d", stranger), `asked "d", but "x" replied`)

		require.NoError(t, vote("b", c))
		require.NoError(t, vote("c", b))
		require.ErrorContains(t, vote("d", b), "counted already")
		require.EqualError(t, vote("d", stranger), `asked "d", but "x" replied`)
	})
}

func TestRejectedAppendDoesNotDeadlockThePipeline(t *testing.T) {
	l := newLeader(t, tcp(t), follower(t, tcp, "b", nil))
	l.heartbeat()
	pipe, err := l.trans.AppendEntriesPipeline("b", l.to)
	require.NoError(t, err)
	defer pipe.Close()

	// As in raft: the sender goes on until a send fails, and the reader stops at the first rejection.
	sent := make(chan error, 1)
	go func() {
		for {
			if _, err := pipe.AppendEntries(l.request(20, nil), new(raft.AppendEntriesResponse)); err != nil {
				sent <- err
				return
			}
		}
	}()
	assert.False(t, (<-pipe.Consumer()).Response().Success)
	eventually(t, func() bool { return len(sent) == 1 })
}

func TestPipelineLeavesAnOldAddressThatStillAnswers(t *testing.T) {
	racy.Skip(t)
	onBothTransports(t, func(t *testing.T, net network) {
		old, moved, movedLog := follower(t, net, "b", nil), net(t), raft.NewInmemStore()
		startRaft(t, "b", moved, movedLog, new(raft.MockFSM))
		a := startLeader(t, monitor.Wrap(net(t)).Transport())
		require.NoError(t, a.AddVoter("b", old, 0, 0).Error())
		for range 20 { // by now it is pipelining
			require.NoError(t, a.Apply(nil, 0).Error())
		}

		a.AddVoter("b", moved.LocalAddr(), 0, 0)
		eventually(t, func() bool {
			last, err := movedLog.LastIndex()
			return err == nil && last > 20
		})
	})
}

func startLeader(t testing.TB, trans raft.Transport) *raft.Raft {
	r := startRaft(t, "a", trans, raft.NewInmemStore(), new(raft.MockFSM))
	require.NoError(t, r.BootstrapCluster(raft.Configuration{Servers: []raft.Server{{ID: "a", Address: trans.LocalAddr()}}}).Error())
	eventually(t, func() bool { return r.State() == raft.Leader })
	return r
}

// slowFSM takes until it is told to load a snapshot.
type slowFSM struct {
	raft.MockFSM
	loaded chan struct{}
}

func (f *slowFSM) Restore(r io.ReadCloser) error {
	<-f.loaded
	return r.Close()
}

func (l *leader) install() error {
	req := &raft.InstallSnapshotRequest{
		RPCHeader: l.header(), SnapshotVersion: raft.SnapshotVersionMax, Term: l.term, LastLogIndex: 40, LastLogTerm: 5, Size: 4,
		Configuration: raft.EncodeConfiguration(raft.Configuration{}),
	}
	return l.trans.InstallSnapshot("b", l.to, req, new(raft.InstallSnapshotResponse), bytes.NewReader([]byte("data")))
}

func TestSnapshotInstallCountsAsContact(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		trans, fsm := net(t), &slowFSM{loaded: make(chan struct{})}
		startRaft(t, "b", trans, raft.NewInmemStore(), fsm)
		l := newLeader(t, net(t), trans.LocalAddr())
		installed := make(chan error)
		go func() { installed <- l.install() }()

		var during []autopilot.Stats
		eventually(t, func() bool { during = append(during, l.take()...); return len(during) >= 3 })
		close(fsm.loaded)
		require.NoError(t, <-installed)
		for _, s := range append(during, l.take()...) {
			assert.True(t, s.Loading)
		}
		assert.Equal(t, autopilot.Stats{ID: "b", Address: l.to, Term: 5, LastIndex: 40}, l.heartbeat())
	})
}

func TestSnapshotsToAFrozenServerCountOnlyOnce(t *testing.T) {
	// The kernel accepts for a process that is stopped, and takes a small snapshot whole.
	frozen, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer frozen.Close()
	inner, err := raft.NewTCPTransportWithLogger("127.0.0.1:0", nil, 1, 200*time.Millisecond, hclog.NewNullLogger())
	require.NoError(t, err)
	defer inner.Close()

	l := newLeader(t, inner, raft.ServerAddress(frozen.Addr().String()))
	require.Error(t, l.install())
	l.take()
	require.Error(t, l.install())
	assert.Empty(t, l.take())

	l.to = "parked/b"
	require.Error(t, l.install())
	assert.Empty(t, l.take(), "one that is never read does not count at all")
}

// plain has none of a transport's optional abilities.
type plain struct{ raft.Transport }

func (plain) AppendEntriesPipeline(raft.ServerID, raft.ServerAddress) (raft.AppendPipeline, error) {
	return nil, raft.ErrPipelineReplicationNotSupported
}

func TestTransportHasTheAbilitiesOfTheInnerOne(t *testing.T) {
	inner := tcp(t)
	assert.Implements(t, (*raft.WithPreVote)(nil), monitor.Wrap(inner).Transport())

	l := newLeader(t, plain{inner}, follower(t, tcp, "b", nil))
	assert.NotImplements(t, (*raft.WithPreVote)(nil), l.trans)
	l.heartbeat()
	_, err := l.trans.AppendEntriesPipeline("b", l.to)
	assert.Same(t, raft.ErrPipelineReplicationNotSupported, err)

	require.NoError(t, startRaft(t, "a", monitor.Wrap(inner).Transport(), raft.NewInmemStore(), new(raft.MockFSM)).Shutdown().Error())
	assert.True(t, inner.(*raft.NetworkTransport).IsShutdown())
}

func TestServersThatHaveLeftAreForgotten(t *testing.T) {
	m := monitor.Wrap(inMemory()(t))
	watch(t, m, new(reports))
	for i := range 10_000 {
		id := raft.ServerID(fmt.Sprint(i))
		require.Error(t, m.Transport().AppendEntries(id, "nowhere", &raft.AppendEntriesRequest{Term: 1}, new(raft.AppendEntriesResponse)))
	}
	assert.Less(t, m.Peers(), 200)
}

// Raft uses one request and one reply for all its heartbeats to a server, and a transport decodes into that reply.
func TestHeartbeatToItsOwnAddressLeavesTheNextOneWhole(t *testing.T) {
	l := newLeader(t, tcp(t), follower(t, tcp, "b", nil))
	req, resp := l.request(0, nil), new(raft.AppendEntriesResponse)
	require.Error(t, l.trans.AppendEntries("b", l.trans.LocalAddr(), req, resp))
	require.NoError(t, l.trans.AppendEntries("b", l.to, req, resp))
	assert.Equal(t, l.header(), req.RPCHeader)
}
