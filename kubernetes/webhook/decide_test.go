package webhook

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// These are the cases that internal/scenario cannot bring about, or not at a chosen moment.

func healthyCluster() *cluster {
	replicas := int32(3)
	c := &cluster{state: autopilot.State{Time: time.Now(), Config: autopilot.DefaultConfig()}}
	c.StatefulSet = &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Name: "kv"}, Spec: appsv1.StatefulSetSpec{Replicas: &replicas}}
	for i := range 3 {
		ip := fmt.Sprint("127.0.1.", i)
		c.Pods = append(c.Pods, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("kv-", i), UID: "now"},
			Status: corev1.PodStatus{
				Phase: corev1.PodRunning, PodIP: ip, PodIPs: []corev1.PodIP{{IP: ip}, {IP: "::1"}},
				Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
			},
		})
		c.state.Servers = append(c.state.Servers, autopilot.ServerState{
			Server:   autopilot.Server{ID: raft.ServerID(fmt.Sprint("s", i)), Address: raft.ServerAddress(ip + ":8300")},
			Suffrage: autopilot.Voter, Answering: true, Responsive: true, Healthy: true, Stable: true, LastContact: c.state.Time,
		})
	}
	return c
}

func TestWhichServerRunsInAPod(t *testing.T) {
	pod := healthyCluster().Pods[1]
	at := func(address raft.ServerAddress) bool {
		return runsIn(autopilot.ServerState{Server: autopilot.Server{ID: "a", Address: address}}, pod)
	}
	for address, want := range map[raft.ServerAddress]bool{
		"127.0.1.1:8300": true, "[::1]:8300": true, "kv-1:8300": true, "kv-1.peers.ours.svc:8300": true,
		"127.0.1.10:8300": false, "kv-10.peers:8300": false, "": false,
	} {
		assert.Equal(t, want, at(address), address)
	}
	assert.True(t, runsIn(autopilot.ServerState{Server: autopilot.Server{ID: "kv-1"}}, pod))
	pod.Status.Phase = corev1.PodFailed
	assert.False(t, at("127.0.1.1:8300"), "another pod may have its IP by now")
}

func TestServerThatAnswersComesBeforeADeadOneAtItsAddress(t *testing.T) {
	c := healthyCluster()
	c.state.Servers[0].Address, c.state.Servers[0].Answering = c.state.Servers[1].Address, false
	c.state.Servers[2].Address, c.state.Servers[2].Answering = c.state.Servers[1].Address, false
	srv, _ := c.serverIn(c.Pods[1])
	assert.EqualValues(t, "s1", srv.ID)
}

func TestPodIsNoMemberOnlyIfEveryMemberIsPlaced(t *testing.T) {
	c := healthyCluster()
	c.state.Servers[1].Address = "elsewhere:8300"
	srv, _ := c.serverIn(c.Pods[1])
	_, err := c.harmless(srv, reply{status: operator.Status{State: &c.state}})
	require.ErrorContains(t, err, `it may be the server "s1", whose address elsewhere:8300 is that of no pod`)

	reason, err := c.harmless(srv, reply{status: operator.Status{Notice: "there is no leader"}})
	require.NoError(t, err, "it says itself that it is in no cluster")
	assert.Equal(t, "its server is no member", reason)
}

// A new leader has yet to hear from some that are well.
func TestServerThatAnswersIsNotDownOnTheLeadersWord(t *testing.T) {
	c, own := healthyCluster(), reply{status: operator.Status{Notice: "there is no leader", ID: "s1", Members: make([]operator.Member, 3)}}
	c.state.Servers[1].Answering, c.state.Servers[1].Responsive = false, false
	reason, err := c.harmless(c.state.Servers[1], own)
	require.NoError(t, err)
	assert.Empty(t, reason)
}

func TestStalledLeaderMayGoIfTheRestAreAStableMajority(t *testing.T) {
	c := healthyCluster()
	c.state.Leader, c.state.Servers[1].Stalled = "s1", true
	own := reply{status: operator.Status{State: &c.state}}
	reason, err := c.harmless(c.state.Servers[1], own)
	require.NoError(t, err)
	assert.Equal(t, "its server leads, and is stalled", reason)

	c.state.Servers[2].Stable = false
	reason, err = c.harmless(c.state.Servers[1], own)
	require.NoError(t, err)
	assert.Empty(t, reason)
}

func TestWebhookThatReachesNobodyKeepsReadyPods(t *testing.T) {
	pod, silent := healthyCluster().Pods[0], reply{err: context.DeadlineExceeded}
	_, err := withoutLeader(pod, silent, silent)
	require.ErrorContains(t, err, "it is Ready, and the webhook reaches no server")

	pod.Status.Conditions = nil
	_, err = withoutLeader(pod, silent, silent)
	require.NoError(t, err)
	_, err = withoutLeader(pod, reply{err: &operator.Error{StatusCode: 403, Message: "wrong token"}}, silent)
	require.ErrorContains(t, err, "wrong token")
}

func TestNonVoterMayGoWhileNoVoterCan(t *testing.T) {
	c := healthyCluster()
	c.state.Servers[2].Suffrage, c.Pods[0].DeletionTimestamp = autopilot.NonVoter, &metav1.Time{}
	require.Error(t, c.checkSafeToStop(c.state.Servers[1]))
	require.NoError(t, c.checkSafeToStop(c.state.Servers[2]))
}

func TestReservationOutlastsAServerThatOnlyPassesForStable(t *testing.T) {
	c, who := healthyCluster(), holder{"kv-1", "before"}
	r := autopilot.Reservation{ID: "s1", Until: c.state.Time.Add(reserveFor)}
	assert.Empty(t, c.releaseReason(r, who, c.state.Time))
	assert.Equal(t, "the pod's successor is stable", c.releaseReason(r, who, c.state.Time.Add(-time.Second)))

	c.Pods[1].Status.Phase = corev1.PodPending
	assert.Empty(t, c.releaseReason(r, who, time.Time{}))
	c.Pods = c.Pods[:1]
	assert.Empty(t, c.releaseReason(r, who, time.Time{}))
	*c.Spec.Replicas = 1
	assert.Equal(t, "the pod has been scaled away", c.releaseReason(r, who, time.Time{}))
}

func TestReservationIsRenewedWhileItsPodIsAway(t *testing.T) {
	var asked []string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		asked = append(asked, r.URL.Path+" "+r.FormValue("holder"))
		fmt.Fprint(w, "{}")
	}))
	defer server.Close()
	h, c, who := withBrokenAPI(t, "{}"), healthyCluster(), holder{"kv-2", "before"}
	c.Pods, c.client = c.Pods[:2], operator.Client{URL: server.URL}
	for _, left := range []time.Duration{6 * time.Minute, 4 * time.Minute} {
		r := autopilot.Reservation{ID: "s2", Until: c.state.Time.Add(left), Holder: who.String()}
		require.NoError(t, h.releaseOrRenew(t.Context(), c, r, who, time.Time{}))
	}
	assert.Equal(t, []string{"/v1/autopilot/reserve kubernetes/kv-2/before"}, asked)
}

func TestAskFindsThePodThatReachesTheLeader(t *testing.T) {
	serve := func(status string) *httptest.Server {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, status) }))
		t.Cleanup(server.Close)
		return server
	}
	pods, servers := healthyCluster().Pods, map[string]*httptest.Server{
		"kv-0": serve(""), "kv-1": serve(`{"notice": "there is no leader", "standing": {"reason": "alone"}}`), "kv-2": serve(`{"state": {}}`),
	}
	servers["kv-0"].Close()
	h := &Handler{client: func(pod *corev1.Pod) operator.Client { return operator.Client{URL: servers[pod.Name].URL} }}

	r := h.ask(t.Context(), pods...)
	assert.True(t, r.fromLeader())
	assert.Equal(t, servers["kv-2"].URL, r.client.URL, "changes go to the server that gave the State")

	servers["kv-2"].Close()
	r = h.ask(t.Context(), pods...)
	assert.False(t, r.silent())
	require.EqualError(t, r.cause(), "there is no leader")

	servers["kv-1"].Close()
	assert.True(t, h.ask(t.Context(), pods...).silent())
	assert.True(t, h.ask(t.Context()).silent())
}
