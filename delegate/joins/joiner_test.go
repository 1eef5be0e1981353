package joins_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/joins"
	"github.com/autopilot/autopilot/testing/cluster"
)

// joiners carries calls to http://ID in memory, so that they run in virtual time. Package node tests them over sockets.
type joiners struct {
	*world
	byID sync.Map
}

func (js *joiners) RoundTrip(r *http.Request) (*http.Response, error) {
	j, found := js.byID.Load(raft.ServerID(r.URL.Host))
	if !found || !js.Node(raft.ServerID(r.URL.Host)).Up() {
		return nil, errors.New("it is down")
	}
	w := httptest.NewRecorder()
	j.(*joins.Joiner).ServeHTTP(w, r)
	return w.Result(), nil
}

func (js *joiners) run(s autopilot.Server, seed raft.ServerID) (_ *joins.Joiner, stop func()) {
	var m *joins.Members
	js.locked(func() { m = js.members[s.ID] })
	j, err := joins.NewJoiner(m, js.Node(s.ID).Autopilot, joins.JoinerOptions{
		Self: s, URL: "http://" + string(s.ID), Seeds: []string{"http://" + string(seed)}, Token: "t", Transport: js,
	})
	require.NoError(js.t, err)
	js.byID.Store(s.ID, j)
	ctx, stop := context.WithCancel(js.t.Context())
	go j.Run(ctx)
	return j, stop
}

func startJoiners(w *world) *joiners {
	js := &joiners{world: w}
	for _, n := range w.Nodes() {
		js.run(autopilot.Server{ID: n.ID, Address: n.Address}, "a")
	}
	time.Sleep(10 * time.Second)
	return js
}

func TestJoinerKeepsAServerJoinedThroughAFollower(t *testing.T) {
	o := cluster.Options{Config: func(c *autopilot.Config) { c.DeadReplicaThreshold = 10 * time.Second }}
	virtual(t, o, func(t *testing.T, w *world) {
		js, d := startJoiners(w), w.launch("d", true)
		j, stop := js.run(d, w.Followers()[0])
		require.Equal(t, "abc+d", w.after(5*time.Second))
		url, err := j.URL(w.Leader().ID)
		require.NoError(t, err)
		assert.Equal(t, "http://"+string(w.Leader().ID), url)

		writes := w.written()
		w.after(time.Minute)
		assert.Equal(t, writes, w.written(), "it is quiet while it is joined")

		w.Partition("d")
		stop()
		require.Equal(t, "abc", w.after(time.Minute))
		w.Heal()
		j, _ = js.run(d, "gone") // it knows the members' URLs
		require.Equal(t, "abc+d", w.after(10*time.Second))

		j.Leave()
		assert.Equal(t, "abc", w.after(time.Minute))
	})
}

func TestJoinerRefuses(t *testing.T) {
	virtual(t, cluster.Options{}, func(t *testing.T, w *world) {
		j, _ := startJoiners(w).byID.Load(w.Followers()[0])
		for _, c := range [][3]string{
			{"wrong", `{"server": {"id": "d", "address": "d"}}`, "Forbidden: the token is missing or wrong"},
			{"t", `{"server": {"address": "d"}}`, "Bad Request: reading the call"},
			{"t", strings.Repeat(" ", 1<<17), "Bad Request: reading the call: http: request body too large"},
			{"t", `{"server": {"id": "d", "address": "d"}, "identity": "other"}`, `Conflict: "d" belongs to the cluster "other"`},
		} {
			r, answer := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(c[1])), httptest.NewRecorder()
			r.Header.Set("Authorization", "Bearer "+c[0])
			j.(*joins.Joiner).ServeHTTP(answer, r)
			assert.Contains(t, http.StatusText(answer.Code)+": "+answer.Body.String(), c[2])
		}
		assert.Equal(t, "abc", w.after(time.Minute))
	})
}
