package operator_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A night is a cluster in virtual time, led by a, with a Handler and a HistoryStore on each node.
// Requests go straight to the Handler that their URL names.
type night struct {
	*cluster.Cluster
	t *testing.T

	mu      sync.Mutex
	hosts   map[raft.ServerID]*host
	disks   map[raft.ServerID]*disk
	instead map[raft.ServerID]http.Handler // what answers at a node's URL, if not its Handler
	copied  int                            // bytes
}

type host struct {
	*operator.Handler
	ctx  context.Context
	stop func()
}

// A disk is a HistoryStore that can fail.
type disk struct {
	mu    sync.Mutex
	data  []byte
	saves int
	time  time.Time
	fault func() error
}

func (d *disk) use(do func()) error {
	d.mu.Lock()
	fault := d.fault
	d.mu.Unlock()
	if fault != nil {
		if err := fault(); err != nil {
			return err
		}
	}
	d.locked(do)
	return nil
}

func (d *disk) locked(do func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	do()
}

func (d *disk) Load() (data []byte, err error) {
	err = d.use(func() { data = d.data })
	return data, err
}

func (d *disk) Save(data []byte) error  { return d.use(func() { d.data = data; d.saves++ }) }
func (d *disk) fail(fault func() error) { d.locked(func() { d.fault = fault }) }

func (d *disk) text() (text string) {
	d.locked(func() { text = string(d.data) })
	return text
}

func (d *disk) SaveTime(at time.Time) error { d.locked(func() { d.time = at }); return nil }

func (d *disk) LoadTime() (at time.Time, _ error) {
	d.locked(func() { at = d.time })
	return at, nil
}

func newNight(t *testing.T, c *cluster.Cluster) *night {
	return &night{Cluster: c, t: t, hosts: map[raft.ServerID]*host{}, disks: map[raft.ServerID]*disk{}, instead: map[raft.ServerID]http.Handler{}}
}

func overNight(t *testing.T, ids []raft.ServerID, test func(*night)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{Servers: cluster.Servers(ids...), Raft: func(c *raft.Config) { c.CommitTimeout = time.Second }})
		n := newNight(t, c)
		c.WaitForVoters(time.Minute, ids...)
		for _, id := range ids {
			n.serve(id)
		}
		n.lead("a")
		test(n)
	})
}

var three, five = []raft.ServerID{"a", "b", "c"}, []raft.ServerID{"a", "b", "c", "d", "e"}

// lead makes a server the leader, and lets that be recorded.
func (n *night) lead(id raft.ServerID) {
	n.Wait(time.Minute, func(s autopilot.State) bool { srv, _ := s.Server(id); return srv.Healthy })
	require.NoError(n.t, n.Leader().Autopilot.Transfer(n.t.Context(), id))
	time.Sleep(2 * time.Second)
}

// nameByCookie is an Authorizer that believes a cookie, which is forwarded.
func nameByCookie(r *http.Request, given string, _ bool) bool {
	if name, err := r.Cookie("name"); err == nil {
		operator.NameCaller(r, name.Value)
	}
	return given == token
}

func (n *night) disk(id raft.ServerID) *disk {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.disks[id] == nil {
		n.disks[id] = new(disk)
	}
	return n.disks[id]
}

// serve runs a Handler on a node.
func (n *night) serve(id raft.ServerID) { n.serveThrough(id, n) }

func (n *night) serveThrough(id raft.ServerID, network http.RoundTripper) {
	h, err := operator.NewHandler(n.Node(id).Autopilot, operator.Options{
		ID: id, Store: n.List, History: n.disk(id), Authorize: nameByCookie, Token: token, Transport: network,
		URL: func(id raft.ServerID) (string, error) { return "http://" + string(id), nil },
	})
	require.NoError(n.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { h.Run(ctx) })
	stop := func() { cancel(); running.Wait() }
	n.t.Cleanup(stop)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.hosts[id] = &host{h, ctx, stop}
}

func (n *night) kill(ids ...raft.ServerID) {
	n.Kill(ids...)
	for _, id := range ids {
		n.hosts[id].stop()
	}
}

func (n *night) restart(ids ...raft.ServerID) {
	for _, id := range ids {
		n.Restart(id)
		n.serve(id)
	}
}

// answer has h answer at the URLs of some nodes or, if it is nil, their Handlers again.
func (n *night) answer(h http.HandlerFunc, ids ...raft.ServerID) {
	n.mu.Lock()
	for _, id := range ids {
		n.instead[id] = h
		if h == nil {
			delete(n.instead, id)
		}
	}
	n.mu.Unlock()
	time.Sleep(6 * time.Second) // for the requests under way, and the pause after a failure
}

func (n *night) RoundTrip(r *http.Request) (*http.Response, error) {
	n.mu.Lock()
	to, instead := n.hosts[raft.ServerID(r.URL.Host)], n.instead[raft.ServerID(r.URL.Host)]
	n.mu.Unlock()
	w := httptest.NewRecorder()
	if instead != nil {
		instead.ServeHTTP(w, r)
		return w.Result(), nil
	}
	if to != nil && to.ctx.Err() == nil {
		to.ServeHTTP(w, r.Clone(r.Context()))
	}
	if to == nil || to.ctx.Err() != nil {
		return nil, errors.New("connection refused")
	}
	if strings.HasSuffix(r.URL.Path, "/copy") {
		n.mu.Lock()
		n.copied += w.Body.Len()
		n.mu.Unlock()
	}
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	return w.Result(), nil
}

// ask sends a request such as "POST /v1/autopilot/pause" in somebody's name, and returns the status.
func (n *night) ask(at raft.ServerID, caller, request, body string) int {
	method, target, _ := strings.Cut(request, " ")
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(n.t.Context(), method, target, strings.NewReader(body))
	r.Header.Set("X-Consul-Token", token)
	r.AddCookie(&http.Cookie{Name: "name", Value: caller})
	n.hosts[at].ServeHTTP(w, r)
	return w.Code
}

// history lets what is under way be copied, and returns the copy of one server.
func (n *night) history(at raft.ServerID, f operator.HistoryFilter) operator.History {
	time.Sleep(500 * time.Millisecond)
	direct := &night{hosts: n.hosts}
	h, err := operator.Client{URL: "http://" + string(at), Token: token, HTTP: &http.Client{Transport: direct}}.History(n.t.Context(), f)
	require.NoError(n.t, err)
	return h
}

// events returns a server's events of some kinds, or of all.
func (n *night) events(at raft.ServerID, since time.Time, kinds ...operator.EventKind) []operator.Event {
	return slices.DeleteFunc(n.history(at, operator.HistoryFilter{Since: since}).Events, func(e operator.Event) bool {
		return len(kinds) > 0 && !slices.Contains(kinds, e.Kind)
	})
}

func (n *night) notices(at raft.ServerID) string {
	return strings.Join(n.history(at, operator.HistoryFilter{}).Notices, "\n")
}

func summaries(events []operator.Event) (all []string) {
	for _, e := range events {
		all = append(all, e.Summary)
	}
	return all
}

func story(events []operator.Event) (text string) {
	for _, e := range events {
		text += fmt.Sprintf("%s | %s\n", e.Summary, e.Reason)
	}
	return text
}

var ever time.Time
