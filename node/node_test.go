package node_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/roster"
	"github.com/autopilot/autopilot/node"
)

func TestBadOptionsNameTheFieldAndWriteNothing(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer taken.Close()
	list, err := roster.New(nil, autopilot.Server{ID: "a", Address: "a"})
	require.NoError(t, err)
	own := func(*raft.Raft) autopilot.ConfigStore { return autopilot.MemoryStore(autopilot.DefaultConfig()) }
	type options = node.Options
	for want, edit := range map[string]func(*options){
		"Dir: it is required":                  func(o *options) { o.Dir = "" },
		"FSM: it is required":                  func(o *options) { o.FSM = nil },
		"Address: it is required":              func(o *options) { o.Address = "" },
		`Address: "host" must be a host and`:   func(o *options) { o.Address = "host" },
		`Address: ":1" is every interface`:     func(o *options) { o.Address = ":1" },
		"Address: listen tcp":                  func(o *options) { o.Address = taken.Addr().String() },
		"Address: whoever reaches 192.0.2.1:1": func(o *options) { o.Address, o.Secret = "192.0.2.1:1", nil },
		"Bind: whoever reaches :0":             func(o *options) { o.Bind, o.Secret = ":0", nil },
		"GossipAddress: whoever reaches :0":    func(o *options) { o.GossipAddress, o.Secret = ":0", nil },
		`Join: the address to join: ""`:        func(o *options) { o.Join = []string{""} },
		"Expect: it must not be negative":      func(o *options) { o.Expect = -1 },
		"Secret: a secret needs 32 random":     func(o *options) { o.Secret = []byte("hunter2") },
		"Secret: all bytes":                    func(o *options) { o.Secret = make([]byte, 32) },
		"OtherSecrets: a secret needs":         func(o *options) { o.OtherSecrets = [][]byte{nil} },
		"SendPlain: it needs Insecure":         func(o *options) { o.SendPlain = true },
		"TLS: it takes the place of Secret":    func(o *options) { o.TLS = new(tls.Config) },
		"TLS: it needs RootCAs":                func(o *options) { o.Secret, o.TLS = nil, &tls.Config{Certificates: make([]tls.Certificate, 1)} },
		"GossipKeys: gossip would be in the": func(o *options) {
			o.Secret, o.TLS = nil, &tls.Config{Certificates: make([]tls.Certificate, 1), RootCAs: x509.NewCertPool()}
		},
		"GossipKeys: ":                          func(o *options) { o.GossipKeys = [][]byte{[]byte("short")} },
		`Tags: "autopilot.x" begins`:            func(o *options) { o.Tags = map[string]string{"autopilot.x": ""} },
		"Tags: ":                                func(o *options) { o.Tags = map[string]string{"x": strings.Repeat("y", 600)} },
		"Raft: ":                                func(o *options) { o.Raft = new(raft.Config) },
		"Raft: its ProtocolVersion":             func(o *options) { o.Raft.ProtocolVersion = 2 },
		"Raft: its LocalID":                     func(o *options) { o.Raft.LocalID = "other" },
		"Config: ":                              func(o *options) { o.Config = new(autopilot.Config) },
		"Config: its LastContactThreshold":      func(o *options) { o.Config.LastContactThreshold = time.Millisecond },
		"Config: it has no effect":              func(o *options) { o.ConfigStore = own },
		"Logs: it goes together with Stable":    func(o *options) { o.Logs = raft.NewInmemStore() },
		"Token: it has no effect":               func(o *options) { o.Authorize = func(*http.Request, string, bool) bool { return true } },
		"Join: it has no effect beside":         func(o *options) { o.Delegate = list },
		"ID: a Delegate needs it":               func(o *options) { o.Delegate, o.Join, o.ID = list, nil, "" },
		"Cluster: gossip gives":                 func(o *options) { o.Cluster = "x" },
		"Join: WithoutGossip it must name":      func(o *options) { o.WithoutGossip, o.Expect = true, 3 },
		"JoinStore: it goes together":           func(o *options) { o.WithoutGossip, o.Config, o.ConfigStore = true, nil, own },
		"Autopilot: one of them is nil":         func(o *options) { o.Autopilot = []autopilot.Option{nil} },
		"Autopilot: autopilot: the Promoter is": func(o *options) { o.Autopilot = []autopilot.Option{autopilot.WithPromoter(nil)} },
		"Transport: no": func(o *options) {
			o.Transport = func(*raft.NetworkTransportConfig) (raft.Transport, error) { return nil, errors.New("no") }
		},
	} {
		o := optionsFor(t, 1)[0]
		dir := filepath.Join(o.Dir, "data")
		o.Dir, o.FSM = dir, new(journal)
		edit(&o)
		_, err := node.Start(t.Context(), o)
		assert.ErrorContains(t, err, "node: Options."+want)
		assert.NoDirExists(t, dir, want)
	}
}

func TestAPauseOutlastsASnapshotAndARestartOfAll(t *testing.T) {
	t.Parallel()
	servers := trio(t, func(o *node.Options) { o.Raft.TrailingLogs = 0 })
	byRole(servers)[1].pause()
	servers[0].write("x")
	for _, s := range servers {
		s.has("x")
		require.NoError(t, s.Raft().Snapshot().Error())
	}
	for _, s := range servers {
		require.NoError(t, s.Close(t.Context()))
	}
	for i := range servers {
		servers[i] = servers[i].restart()
		assert.Equal(t, []string{"x"}, servers[i].journal.all()[:1], "it is restored from the snapshot")
		c, _, err := servers[i].ConfigStore().Load(t.Context())
		require.NoError(t, err)
		assert.True(t, c.Paused)
	}
	assert.True(t, servers[0].seesVoters(3).Config.Paused)
}

func TestALaterServerJoinsAndOneLeaves(t *testing.T) {
	t.Parallel()
	for name, without := range map[string]bool{"with gossip": false, "without": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			all := optionsFor(t, 4, func(o *node.Options) { o.Expect, o.Join, o.WithoutGossip = 3, o.Join[:3], without })
			servers := byRole(form(t, all[:3]))
			servers[0].write("x")
			all[3].Join = []string{servers[1].Address(), servers[2].Address()} // followers
			late := start(t, all[3])
			late.has("x")
			assert.Regexp(t, "^20[02] ", servers[0].ask("POST /leave", ""))
			_, stays := late.seesVoters(3).Server(servers[0].ID())
			assert.False(t, stays)
			assert.Contains(t, servers[0].ask("GET /readyz", ""), "503 not ready: it has left")
			eventually(t, "it is ready", func() bool { return late.Ready() == nil })
		})
	}
}

func TestAServerThatWasPrunedJoinsAgainThroughAFollower(t *testing.T) {
	t.Parallel()
	all := optionsFor(t, 4, func(o *node.Options) {
		o.Expect, o.Join, o.WithoutGossip, o.Config.DeadReplicaThreshold = 3, o.Join[:3], true, time.Second
	})
	servers := byRole(form(t, all[:3]))
	all[3].Join, all[3].Expect, all[3].ReadReplica = []string{servers[1].Address()}, 0, true
	replica := start(t, all[3])
	servers[0].write("before")
	replica.has("before")
	replica.stop()
	servers[0].seesVoters(3)
	servers[0].write("after")
	replica.restart().has("before", "after")
}

func TestCloseHandsOver(t *testing.T) {
	t.Parallel()
	servers := byRole(trio(t))
	servers[0].sees("stable servers", func(s autopilot.State) bool { return s.Servers[0].Stable && s.Servers[1].Stable && s.Servers[2].Stable })
	require.NoError(t, servers[0].Err())
	require.NoError(t, servers[0].Close(t.Context()))
	<-servers[0].Done()
	steps := servers[0].Autopilot().Steps()
	require.NotEmpty(t, steps)
	assert.Equal(t, autopilot.ActionTransfer, steps[len(steps)-1].Action)
	assert.Equal(t, "503 it has shut down", servers[0].ask("GET /livez", ""))
}

func TestANodeWhoseRaftIsShutDownStops(t *testing.T) {
	t.Parallel()
	s := form(t, optionsFor(t, 1))[0]
	s.Raft().Shutdown()
	<-s.Done()
	require.ErrorIs(t, s.Err(), raft.ErrRaftShutdown)
}

func TestAFolderIsForOneServer(t *testing.T) {
	t.Parallel()
	s := form(t, optionsFor(t, 1))[0]
	o := s.options
	o.FSM, o.Address = new(journal), free.Next()
	_, err := node.Start(t.Context(), o)
	require.ErrorContains(t, err, "is in use by another process")
	s.stop()
	o.ID = "z"
	_, err = node.Start(t.Context(), o)
	require.ErrorContains(t, err, `belongs to the server "a", not to "z"`)
}

func TestAProgramBringsItsOwnParts(t *testing.T) {
	t.Parallel()
	var hooked sync.Map
	store, all := autopilot.MemoryStore(*quickConfig()), optionsFor(t, 4)
	addresses, listed := map[raft.ServerID]string{}, []autopilot.Server{}
	for _, o := range all {
		addresses[o.ID], listed = o.Address, append(listed, autopilot.Server{ID: o.ID, Address: raft.ServerAddress(free.Next())})
	}
	// The list has another Config than the store. Node goes by the store.
	list, err := roster.New(nil, listed[:3]...)
	require.NoError(t, err)
	for i := range all {
		o, disk := &all[i], raft.NewInmemStore()
		o.Expect, o.Join, o.Config, o.Token, o.Cluster, o.Delegate = 3, nil, nil, "", "own", list
		o.Logs, o.Stable, o.Snapshots = disk, disk, raft.NewInmemSnapshotStore()
		o.ConfigStore = func(*raft.Raft) autopilot.ConfigStore { return store }
		o.Authorize = func(_ *http.Request, given string, _ bool) bool { return given == token }
		o.PeerAddress = func(s autopilot.Server) string { return addresses[s.ID] }
		o.Transport = func(c *raft.NetworkTransportConfig) (raft.Transport, error) {
			return raft.NewTCPTransportWithConfig(string(listed[i].Address), nil, c)
		}
		o.Autopilot = []autopilot.Option{autopilot.WithJoinHook(func(_ context.Context, s autopilot.Server, _ []autopilot.Server) error {
			hooked.Store(s.ID, true)
			return nil
		})}
	}
	servers := byRole(form(t, all[:3]))
	servers[1].write("x")
	late := start(t, all[3])
	require.NoError(t, list.Set(listed...))
	late.has("x")
	_, called := hooked.Load(late.ID())
	assert.True(t, called)

	servers[1].pause()
	assert.True(t, servers[1].sees("a State", func(autopilot.State) bool { return true }).Config.Paused)
	assert.Equal(t, "own", late.Autopilot().Standing().Identity)
	assert.Regexp(t, "^403", late.ask("GET /metrics", "", "Authorization: Bearer other"))
	require.ErrorContains(t, late.Leave(t.Context()), "the Delegate's list says who belongs")
	assert.NoFileExists(t, filepath.Join(all[0].Dir, "raft.db"))
	for index := uint64(1); index <= servers[0].Raft().AppliedIndex(); index++ {
		var l raft.Log
		require.NoError(t, servers[0].options.Logs.GetLog(index, &l))
		assert.Empty(t, l.Extensions, "with the application's ConfigStore node writes no entry")
	}
}

func TestOnLeaderSeesTheSameRequestThroughAFollower(t *testing.T) {
	t.Parallel()
	const pattern = "GET /locks/{name}/{rest...}"
	servers := trio(t)
	for _, s := range servers {
		s.web.Config.Handler.(*http.ServeMux).Handle(pattern, s.OnLeader("lock", func(w http.ResponseWriter, r *http.Request) error {
			return json.NewEncoder(w).Encode([]string{r.PathValue("name"), r.PathValue("rest"), r.Pattern, r.Host, r.RemoteAddr})
		}))
	}
	for _, s := range servers {
		var client string
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(c httptrace.GotConnInfo) { client = c.Conn.LocalAddr().String() }})
		r, err := http.NewRequestWithContext(ctx, http.MethodGet, s.web.URL+"/locks/a%2F%0A%C3%A9&b/c/d", nil)
		require.NoError(t, err)
		r.Host = "orders.example"
		r.Header.Set("Autopilot-Route", "host=forged")
		resp, err := http.DefaultClient.Do(r)
		require.NoError(t, err)
		var seen []string
		require.NoError(t, errors.Join(json.NewDecoder(resp.Body).Decode(&seen), resp.Body.Close()))
		assert.Equal(t, []string{"a/\né&b", "c/d", pattern, "orders.example", client}, seen)
	}
}

func TestOnLeader(t *testing.T) {
	t.Parallel()
	servers := byRole(trio(t, func(o *node.Options) { o.Raft = nil })) // slow to elect another
	var calls atomic.Int64
	var follower http.Handler
	for _, s := range servers[:2] {
		follower = s.OnLeader("echo", func(w http.ResponseWriter, r *http.Request) error {
			body, _ := io.ReadAll(r.Body)
			switch calls.Add(1); string(body) {
			case "lost":
				return raft.ErrLeadershipLost
			case "broken":
				return errors.New("broken")
			case "refused once":
				if calls.Load() == 1 {
					return raft.ErrNotLeader
				}
			}
			_, _ = fmt.Fprint(w, s.ID(), " ", r.URL, " ", r.Header.Get("X-Own"), " ", len(body))
			return nil
		})
	}
	s := servers[1]
	s.web.Config.Handler.(*http.ServeMux).Handle("/echo/", follower)
	answer := fmt.Sprintf("200 %s /echo/a%%2Fb?q=1 own ", servers[0].ID())
	for _, c := range []struct {
		body, want string
		calls      int64
	}{
		{"", answer + "0", 1},
		{strings.Repeat("x", 4<<20), answer + "4194304", 1},
		{strings.Repeat("x", 4<<20+1), "413 the body is larger than 4 MiB", 0},
		{"refused once", answer + "12", 2},
		{"lost", "504 the write may or may not be applied: " + raft.ErrLeadershipLost.Error(), 1},
		{"broken", "500 broken", 1},
	} {
		calls.Store(0)
		assert.Equal(t, c.want, s.ask("PUT /echo/a%2Fb?q=1", c.body, "X-Own: own"))
		assert.Equal(t, c.calls, calls.Load(), c.want)
	}
	assert.Panics(t, func() { s.OnLeader("echo", nil) })

	servers[0].stop()
	servers[2].stop()
	eventually(t, "it knows no leader", func() bool { _, id := s.Raft().LeaderWithID(); return id == "" && s.Raft().State() != raft.Leader })
	assert.Equal(t, "503 not applied: no leader is known", s.ask("PUT /echo/", ""))
}

func TestPeersJSONMakesAClusterOfOneThatKeepsTheConfig(t *testing.T) {
	t.Parallel()
	servers := byRole(trio(t))
	kept, identity := servers[0], servers[0].Autopilot().Standing().Identity
	kept.pause()
	kept.write("x")
	for _, s := range servers {
		s.stop()
	}
	text := fmt.Sprintf("\ufeff[{\"id\": %q, \"address\": %q}]\r\n", kept.ID(), kept.Address())
	require.NoError(t, os.WriteFile(filepath.Join(kept.options.Dir, "peers.json"), []byte(text), 0o600))
	kept = kept.restart()
	assert.True(t, kept.seesVoters(1).Config.Paused)
	assert.Equal(t, []string{"x"}, kept.journal.all()[:1])
	assert.NotEqual(t, identity, kept.Autopilot().Standing().Identity)
}
