package operator_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

// hosts carries requests to handlers by server ID with no socket, for virtual time. An ID without one hangs.
type hosts struct{ sync.Map }

func (h *hosts) RoundTrip(r *http.Request) (*http.Response, error) {
	if handler, up := h.Load(raft.ServerID(r.URL.Host)); up {
		w := httptest.NewRecorder()
		handler.(http.Handler).ServeHTTP(w, r)
		if r.Context().Err() == nil {
			return w.Result(), nil
		}
	}
	<-r.Context().Done()
	return nil, context.Cause(r.Context())
}

func (h *hosts) client(id raft.ServerID) operator.Client {
	return operator.Client{URL: "http://" + string(id), Token: token, HTTP: &http.Client{Transport: h, Timeout: time.Minute}}
}

func (h *hosts) status(t *testing.T, id raft.ServerID) operator.Status {
	status, err := h.client(id).Status(t.Context())
	require.NoError(t, err)
	return status
}

func inVirtualTime(t *testing.T, test func(*testing.T, *cluster.Cluster, *hosts)) {
	synctest.Test(t, func(t *testing.T) {
		c, h := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a", "b", "c", "d"), Pipes: true}), new(hosts)
		time.Sleep(time.Minute)
		require.NoError(t, c.Leader().Autopilot.Transfer(t.Context(), "a"))
		for _, n := range c.Nodes() {
			handler, err := operator.NewHandler(n.Autopilot, operator.Options{
				ID: n.ID, Store: c.List, Transport: h, Authorize: guarded.Authorize,
				URL: func(id raft.ServerID) (string, error) { return h.client(id).URL, nil },
			})
			require.NoError(t, err)
			h.Store(n.ID, handler)
			go handler.Run(t.Context())
		}
		time.Sleep(time.Second)
		test(t, c, h)
	})
}

func TestFollowerNamesALeaderThatHangs(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, _ *cluster.Cluster, h *hosts) {
		b, _ := h.Load(raft.ServerID("b"))
		h.Delete(raft.ServerID("a"))
		time.Sleep(2 * time.Second)
		assert.Equal(t, `no State has come from the leader "a" lately`, b.(*operator.Handler).Status().Notice)
		status := h.status(t, "b")
		assert.Equal(t, `the leader "a" cannot be reached: it does not answer`, status.Notice)
		assert.InDelta(t, 5, status.Age, 0.6)
	})
}

func TestFollowerDoesNotPassOnAnotherServersStanding(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, _ *cluster.Cluster, h *hosts) {
		c, _ := h.Load(raft.ServerID("c"))
		h.Store(raft.ServerID("a"), c) // it answers as a leader that has just been deposed
		time.Sleep(2 * time.Second)
		status := h.status(t, "b")
		assert.EqualValues(t, "b", status.ID)
		assert.Contains(t, status.Notice, `the leader "a" has no State to give`)
	})
}

func TestNewLeaderSaysThatItIsNotReady(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, c *cluster.Cluster, h *hosts) {
		c.List.Configure(func(c *autopilot.Config) { c.LastContactThreshold = time.Minute })
		time.Sleep(time.Second)
		c.Kill("a")
		time.Sleep(10 * time.Second)
		for _, id := range []raft.ServerID{"b", "c", "d"} {
			assert.Contains(t, h.status(t, id).Notice, autopilot.ErrNotReady.Error())
		}
	})
}

func TestRemovedServerSaysSo(t *testing.T) {
	inVirtualTime(t, func(t *testing.T, c *cluster.Cluster, h *hosts) {
		c.List.SetStatus(autopilot.StatusLeft, "d")
		time.Sleep(time.Minute)
		status := h.status(t, "d")
		assert.Equal(t, `this server has been removed from the cluster by "a", as it is listed as left; ask another server`, status.Notice)
		assert.Contains(t, status.Standing.Reason, "has been removed")
		assert.ErrorContains(t, h.client("d").Pause(t.Context()), "has been removed")
	})
}

func TestRemovedServerClaimsOnlyWhatRaftTellsIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a", "b", "c", "d", "e"), Pipes: true})
		told, away := c.Followers()[0], c.Followers()[1]
		c.Kill(away)
		c.List.SetStatus(autopilot.StatusLeft, told, away)
		time.Sleep(time.Minute)
		require.Len(t, c.Leader().Autopilot.Members(), 3)
		restarted := func(id raft.ServerID) operator.Status {
			h, err := operator.NewHandler(c.Restart(id).Autopilot, operator.Options{ID: id, Store: c.List})
			require.NoError(t, err)
			time.Sleep(time.Minute)
			return h.Status()
		}
		assert.Contains(t, restarted(told).Notice, "it has been removed, unless it was cut off while it was joining")

		status := restarted(away)
		assert.Len(t, status.Members, 5, "raft has told it nothing")
		assert.Equal(t, "there is no leader: the quorum is lost and writes have stopped, unless this server is only cut off or was removed", status.Notice)
		assert.Contains(t, status.Standing.Reason, "or was removed while it was away")
	})
}
