package monitor_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A member is one server, set up as the README has it.
type member struct {
	*raft.Raft
	monitor *monitor.Monitor
	pilot   *autopilot.Autopilot
	fsm     *raft.MockFSM
	self    raft.Server
}

func (m *member) meta() *metadata.Store { return m.monitor.Metadata() }

func watched(t testing.TB, trans raft.Transport, store store) (*monitor.Monitor, raft.LogStore) {
	m := monitor.Wrap(trans)
	logs, err := m.WatchDisk(store, store)
	require.NoError(t, err)
	return m, logs
}

// startMember starts a server. Without setUp it has no WatchDisk.
func startMember(t testing.TB, id raft.ServerID, trans raft.Transport, setUp func(*monitor.Monitor) error) *member {
	store := raft.NewInmemStore()
	m, logs := &member{monitor: monitor.Wrap(trans), fsm: new(raft.MockFSM), self: raft.Server{ID: id, Address: trans.LocalAddr()}}, raft.LogStore(store)
	if setUp != nil {
		m.monitor, logs = watched(t, trans, store)
		require.NoError(t, setUp(m.monitor))
	}
	conf := raft.DefaultConfig()
	conf.LocalID, conf.Logger = id, hclog.NewNullLogger()
	var err error
	m.Raft, err = raft.NewRaft(conf, m.fsm, logs, store, raft.NewInmemSnapshotStore(), m.monitor.Transport())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, m.Shutdown().Error()) })
	return m
}

func (m *member) manage(t testing.TB) {
	config := autopilot.DefaultConfig()
	config.Paused = true
	list := cluster.NewList(config)
	list.Set(autopilot.Server{ID: m.self.ID, Address: m.self.Address})
	var err error
	m.pilot, err = autopilot.New(m.Raft, list, m.monitor)
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { _ = m.pilot.Run(ctx) }) // it fails only if raft shuts down
	t.Cleanup(func() { cancel(); running.Wait() })
}

func named(name string) func(*monitor.Monitor) error {
	return func(m *monitor.Monitor) error { return m.SetIdentity(name) }
}

// inVirtualTime runs a test on the in-memory transport, so that no load on the machine causes an election.
func inVirtualTime(t *testing.T, test func(*testing.T, network)) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Minute) }) // for the calls that nobody answers
		test(t, inMemory())
	})
}

// form bootstraps the first member with all of them as voters, and returns when it leads.
func form(t testing.TB, members ...*member) {
	var servers []raft.Server
	for _, m := range members {
		servers = append(servers, m.self)
	}
	require.NoError(t, members[0].BootstrapCluster(raft.Configuration{Servers: servers}).Error())
	eventually(t, func() bool { return members[0].Apply([]byte(members[0].self.Address), 0).Error() == nil })
	for _, m := range members {
		if m.monitor != nil {
			m.manage(t)
		}
	}
}

func TestClustersThatMeetChangeNothingAndBothSaySo(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, net network) {
		a, b := startMember(t, "a", net(t), named("ours")), startMember(t, "b", net(t), named("ours"))
		x := startMember(t, "a", net(t), named("theirs"))
		form(t, a, b)
		form(t, x)
		term := b.CurrentTerm()
		require.NoError(t, x.AddNonvoter("b", b.self.Address, 0, 0).Error())
		require.NoError(t, x.Apply([]byte("theirs"), 0).Error())
		time.Sleep(time.Minute)

		assert.Equal(t, term, b.CurrentTerm())
		assert.Equal(t, a.fsm.Logs(), b.fsm.Logs())
		assert.Equal(t, []raft.Server{a.self, b.self}, b.pilot.Members())
		ours, err := a.pilot.State()
		require.NoError(t, err)
		assert.Equal(t, []autopilot.Stranger{{Address: string(x.self.Address), Identity: "theirs"}}, ours.Strangers, "as its follower tells")
		theirs, err := x.pilot.State()
		require.NoError(t, err)
		assert.Equal(t, []autopilot.Stranger{{Address: string(b.self.Address), Identity: "ours"}}, theirs.Strangers)

		require.NoError(t, x.RemoveServer("b", 0, 0).Error())
		time.Sleep(metadata.StrangerTTL + time.Minute)
		ours, err = a.pilot.State()
		require.NoError(t, err)
		assert.Empty(t, ours.Strangers)
	})
}

func TestNoCallOfAStrangerIsActedOn(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		b := startMember(t, "b", net(t), named("ours"))
		m, _ := watched(t, net(t), raft.NewInmemStore())
		require.NoError(t, m.SetIdentity("theirs"))
		l := &leader{t: t, trans: m.Transport(), to: b.self.Address, term: 5}
		t.Cleanup(func() { _ = l.trans.(raft.WithClose).Close() })

		const refused = "it belongs to another cluster: ours"
		require.ErrorContains(t, l.trans.AppendEntries("b", l.to, l.request(0, nil), new(raft.AppendEntriesResponse)), refused)
		require.ErrorContains(t, l.install(), refused)
		require.ErrorContains(t, l.trans.AppendEntries("b", l.to, l.request(0, entries(5, 1, 3)), new(raft.AppendEntriesResponse)), refused)
		require.ErrorContains(t, l.trans.TimeoutNow("b", l.to, &raft.TimeoutNowRequest{RPCHeader: l.header()}, new(raft.TimeoutNowResponse)), refused)
		require.ErrorContains(t, l.trans.RequestVote("b", l.to, &raft.RequestVoteRequest{RPCHeader: l.header(), Term: 5}, new(raft.RequestVoteResponse)), refused)
		require.ErrorContains(t, l.trans.(raft.WithPreVote).RequestPreVote("b", l.to,
			&raft.RequestPreVoteRequest{RPCHeader: l.header(), Term: 5}, new(raft.RequestPreVoteResponse)), refused, "or raft would believe its term")
		assert.Zero(t, b.CurrentTerm())
		assert.Zero(t, b.LastIndex())
		assert.Equal(t, raft.Follower, b.State())
	})
}

func TestServerThatAwaitsItsIdentityTakesNoCall(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		b := startMember(t, "b", net(t), func(m *monitor.Monitor) error { m.Metadata().SetAwaitingIdentity(true); return nil })
		l := newLeader(t, net(t), b.self.Address)
		require.ErrorContains(t, l.trans.AppendEntries("b", l.to, l.request(0, nil), new(raft.AppendEntriesResponse)), "yet to learn")
		assert.Zero(t, b.CurrentTerm())
		b.meta().SetAwaitingIdentity(false)
		assert.EqualValues(t, 5, l.heartbeat().Term)
	})
}

func TestIdentityOfARunningClusterIsFinalOnceEveryVoterHasIt(t *testing.T) {
	making := func(m *monitor.Monitor) error { _, err := m.Discovery(raft.Server{}); return err }
	inVirtualTime(t, func(t *testing.T, net network) {
		a, b, old := startMember(t, "a", net(t), making), startMember(t, "b", net(t), making), startMember(t, "c", net(t), nil)
		require.NoError(t, b.meta().Update(func(r *metadata.Record) { r.Identity = metadata.Identity{Name: "earlier", Provisional: true} }))
		form(t, a, b, old)
		time.Sleep(time.Minute)
		id := a.meta().Record().Identity
		assert.True(t, id.Provisional)
		assert.Equal(t, id, b.meta().Record().Identity)
		assert.False(t, b.meta().Record().Empty)
		assert.Equal(t, a.fsm.Logs(), old.fsm.Logs())

		require.NoError(t, a.LeadershipTransferToServer("c", old.self.Address).Error())
		eventually(t, func() bool { return old.DemoteVoter("nobody", 0, 0).Error() == nil })
		require.NoError(t, old.LeadershipTransferToServer("b", b.self.Address).Error())
		eventually(t, func() bool { return b.DemoteVoter("c", 0, 0).Error() == nil })
		time.Sleep(time.Second)
		assert.Equal(t, metadata.Identity{Name: id.Name}, a.meta().Record().Identity)
		assert.Equal(t, metadata.Identity{Name: id.Name}, b.meta().Record().Identity)
	})
}

func TestIdentityIsKeptUntilARecovery(t *testing.T) {
	store := raft.NewInmemStore()
	require.ErrorContains(t, monitor.Wrap(inMemory()(t)).SetIdentity("ours"), "call WatchDisk first")
	m, _ := watched(t, inMemory()(t), store)
	for _, name := range []string{"", "two\nlines", "\xff", strings.Repeat("x", metadata.MaxName+1)} {
		require.ErrorContains(t, m.SetIdentity(name), "a cluster's identity must")
	}
	require.NoError(t, m.SetIdentity("ours"))

	m, _ = watched(t, inMemory()(t), store)
	require.NoError(t, m.SetIdentity("ours"))
	require.ErrorContains(t, m.SetIdentity("theirs"), `belongs to the cluster "ours"`)
	require.NoError(t, m.Recovered("ours again"))

	m, _ = watched(t, inMemory()(t), store)
	require.Error(t, m.SetIdentity("ours"))
	require.NoError(t, m.SetIdentity("ours again"))

	require.NoError(t, store.Set([]byte("autopilot-history"), []byte("{")))
	_, err := monitor.Wrap(inMemory()(t)).WatchDisk(store, store)
	require.ErrorContains(t, err, "autopilot-history")
}

func TestServerThatHasBootstrappedAgainIsEmptyAndOneThatHasRunIsNot(t *testing.T) {
	for term, empty := range map[uint64]bool{1: true, 2: false} {
		store := raft.NewInmemStore()
		require.NoError(t, store.StoreLogs(entries(1, 1, 1)))
		require.NoError(t, store.SetUint64([]byte("CurrentTerm"), term))
		m, _ := watched(t, inMemory()(t), store)
		assert.Equal(t, empty, m.Metadata().Record().Empty)
	}
}

func TestSnapshotGoesNeitherToItsSenderNorToAnotherServer(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		trans := net(t)
		a := startRaft(t, "a", trans, raft.NewInmemStore(), new(raft.MockFSM))
		l := newLeader(t, trans, trans.LocalAddr())
		require.ErrorContains(t, l.install(), "this server's own address")
		require.ErrorContains(t, l.trans.TimeoutNow("b", l.to, &raft.TimeoutNowRequest{RPCHeader: l.header()}, new(raft.TimeoutNowResponse)), "own address")
		assert.Zero(t, a.CurrentTerm())

		l.to = follower(t, net, "x", nil)
		require.Error(t, l.trans.AppendEntries("b", l.to, l.request(0, nil), new(raft.AppendEntriesResponse)))
		require.ErrorContains(t, l.install(), `asked "b", but "x" replied`)
	})
}

func TestServerTakesNoCallOfItsOwnUnderAnotherName(t *testing.T) {
	a := startMember(t, "a", tcp(t), named("ours"))
	_, port, _ := strings.Cut(string(a.self.Address), ":")
	l := &leader{t: t, trans: a.monitor.Transport(), to: raft.ServerAddress("localhost:" + port), term: 5}
	require.ErrorContains(t, l.install(), `"a" replied`)
	assert.Zero(t, a.CurrentTerm())
}

func TestErrorForAnotherNameShowsHowToRename(t *testing.T) {
	store := raft.NewInmemStore()
	restart := func() *monitor.Monitor { m, _ := watched(t, inMemory()(t), store); return m }
	require.NoError(t, restart().SetIdentity("ours"))
	err := restart().SetIdentity("new")
	require.ErrorContains(t, err, `Rename("ours", "new")`)
	assert.NotContains(t, err.Error(), "wipe")
	require.ErrorContains(t, restart().Rename("theirs", "new"), `belongs to the cluster "ours"`)
	for range 2 {
		require.NoError(t, restart().Rename("ours", "new"))
	}
	require.NoError(t, restart().SetIdentity("new"))
	require.Error(t, restart().SetIdentity("ours"))
}

// These are records as the last release has stored them. Every later version must read them, so never edit one.
func TestRecordsOfTheLastReleaseAreRead(t *testing.T) {
	command := &raft.Log{Index: 3, Term: 2, Type: raft.LogCommand}
	for name, tt := range map[string]struct {
		stored        string
		log           []*raft.Log
		empty, formed bool
	}{
		"a member":                     {`{"identity":"ours"}`, append(entries(2, 1, 2), command), false, true},
		"one with a compacted log":     {`{"identity":"ours"}`, entries(2, 8, 9), false, true},
		"one with only a snapshot":     {`{"identity":"ours"}`, nil, false, true},
		"a new server":                 {`{"identity":"ours","empty":true}`, nil, true, false},
		"one that is being refilled":   {`{"identity":"ours","empty":true,"partial":true}`, append(entries(2, 1, 2), command), true, true},
		"one that plain raft filled":   {`{"identity":"ours","empty":true}`, append(entries(2, 1, 2), command), false, true},
		"a leader of a failed attempt": {`{"identity":"ours"}`, entries(2, 1, 3), false, false},
		"one that it had reached":      {`{"identity":"ours","empty":true,"partial":true}`, entries(2, 1, 2), true, false},
	} {
		store := raft.NewInmemStore()
		require.NoError(t, errors.Join(store.Set([]byte("autopilot-history"), []byte(tt.stored)), store.SetUint64([]byte("CurrentTerm"), 2), store.StoreLogs(tt.log)))
		m, _ := watched(t, inMemory()(t), store)
		r := m.Metadata().Record()
		assert.Equal(t, []bool{tt.empty, tt.formed}, []bool{r.Empty, r.Formed}, name)
		require.NoError(t, m.SetIdentity("ours"), name)
	}
}

// The leader has seen this server empty, and it is wiped again before the entries arrive.
func TestEmptyServerRefusesEntriesThatAreMeantForAnotherDisk(t *testing.T) {
	onBothTransports(t, func(t *testing.T, net network) {
		first, second := startMember(t, "b", net(t), named("ours")), startMember(t, "b", net(t), named("ours"))
		inner := &redirected{Transport: net(t)}
		inner.to.Store(&first.self.Address)
		m, _ := watched(t, inner, raft.NewInmemStore())
		l := &leader{t: t, trans: m.Transport(), to: first.self.Address, term: 6}
		send := func(logs []*raft.Log) error {
			return l.trans.AppendEntries("b", l.to, l.request(0, logs), new(raft.AppendEntriesResponse))
		}
		require.NoError(t, send(nil))

		inner.to.Store(&second.self.Address)
		require.ErrorContains(t, send(entries(5, 1, 3)), "it has an empty disk")
		assert.Zero(t, second.LastIndex())
		require.NoError(t, send(entries(5, 1, 3)))
		assert.EqualValues(t, 3, second.LastIndex())
	})
}

// Under its old name, the survivor would obey the lost servers if they came back.
func TestNameMadeUpByARecoveryYieldsToNone(t *testing.T) {
	store := raft.NewInmemStore()
	restart := func() *monitor.Monitor { m, _ := watched(t, inMemory()(t), store); return m }
	require.NoError(t, restart().SetIdentity("ours"))
	require.NoError(t, restart().Recovered(""))
	require.Error(t, restart().SetIdentity("ours"))
}

// An append may reach a wiped server before its leader knows of the wipe, and so without a goal.
func TestGoalOfARefillIsTheLeadersLastIndex(t *testing.T) {
	net := inMemory()
	b, inner, store := startMember(t, "b", net(t), named("ours")), net(t), raft.NewInmemStore()
	require.NoError(t, store.StoreLogs(entries(5, 1, 100)))
	m, logs := watched(t, inner, store)
	require.NoError(t, logs.StoreLogs(entries(5, 101, 101)))
	l := &leader{t: t, trans: m.Transport(), to: b.self.Address, term: 5}
	send := func(trans raft.Transport, first, last uint64) {
		req := l.request(first-1, entries(5, first, last))
		req.LeaderCommitIndex = 10
		require.NoError(t, trans.AppendEntries("b", l.to, req, new(raft.AppendEntriesResponse)))
	}
	send(inner, 101, 101)
	send(l.trans, 1, 100)
	assert.True(t, b.monitor.Standing().Empty)
	send(l.trans, 101, 101)
	assert.False(t, b.monitor.Standing().Empty)
}

// The program bootstraps on its own store, and waits for a leader before it makes an autopilot.
func TestClusterFormsThatIsBootstrappedAfterWatchDisk(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, net network) {
		transports := []raft.Transport{net(t), net(t)}
		first := raft.Configuration{Servers: []raft.Server{{ID: "a", Address: transports[0].LocalAddr()}, {ID: "b", Address: transports[1].LocalAddr()}}}
		var r *raft.Raft
		for i, s := range first.Servers {
			store, conf := raft.NewInmemStore(), raft.DefaultConfig()
			m, logs := watched(t, transports[i], store)
			conf.LocalID = s.ID
			require.NoError(t, raft.BootstrapCluster(conf, store, store, raft.NewInmemSnapshotStore(), m.Transport(), first))
			r = startRaftOn(t, s.ID, m.Transport(), logs, store, new(raft.MockFSM))
		}
		eventually(t, func() bool { _, leader := r.LeaderWithID(); return leader != "" })
	})
}

func TestLocateFindsOnlyThatServerOfThisClusterAndChangesNothing(t *testing.T) {
	a, b := startMember(t, "a", tcp(t), named("ours")), startMember(t, "b", tcp(t), named("ours"))
	stranger := startMember(t, "b", tcp(t), named("theirs"))
	form(t, a, b)

	assert.True(t, a.monitor.Locate("b", b.self.Address))
	assert.True(t, a.monitor.Locate("a", a.self.Address), "a leader may have two addresses")
	assert.False(t, a.monitor.Locate("c", b.self.Address))
	assert.False(t, a.monitor.Locate("b", stranger.self.Address))
	assert.Empty(t, stranger.Leader())
	assert.Zero(t, stranger.CurrentTerm())
}
