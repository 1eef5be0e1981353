//go:build linux

package scenario

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// With three Nodes, a drained pod has nowhere to go until its Node is uncordoned.
func TestTwoDrainsAtOnce(t *testing.T) {
	w := deployKV(t, 3)
	pods := w.leaderFirst()[:2]
	drains := []*process{w.drain(pods[0]), w.drain(pods[1])}
	w.await("one drain ends", func(c *assert.CollectT) { assert.True(c, drains[0].ended() || drains[1].ended()) })
	first, second := 0, 1
	if drains[1].ended() {
		first, second = 1, 0
	}
	w.succeeds(drains[first])
	w.await("the other drain is told why it waits", func(c *assert.CollectT) {
		assert.Regexp(c, `will retry after 5s.* must stay: 1 stable voter of 3 would remain, and a majority is 2; "`+pods[first].id+`" is reserved`, drains[second].output())
	})
	w.requireNoHarm()
	require.False(t, drains[second].ended())

	w.kubectl("uncordon", pods[first].pod.Spec.NodeName)
	w.succeeds(drains[second])

	// Webhooks that know nothing of the second reservation release it.
	w.setDown("webhook", true)
	require.Len(t, w.state().Config.Reserved, 1)
	w.kubectl("uncordon", pods[second].pod.Spec.NodeName)
	w.setDown("webhook", false)
	w.settle(3)
	w.requireNoHarm()
}

func TestTwoDrainsCostTheQuorumWithoutTheWebhook(t *testing.T) {
	w := deployKV(t, 3)
	w.removeWebhook()
	for _, drain := range []*process{w.drain(w.pod("kv-0")), w.drain(w.pod("kv-1"))} {
		w.succeeds(drain)
	}
	w.requireQuorumLost()
}

func TestDrainWhileAnotherVoterIsDown(t *testing.T) {
	w := deployKV(t, 4)
	down := w.pod("kv-2")
	w.crash("kv-2")
	drain := w.drain(w.pod("kv-0"))
	w.await("the drain is told why it waits", func(c *assert.CollectT) {
		assert.Regexp(c, `kv-0 must stay: .*"`+down.id+`" is unhealthy`, drain.output())
	})
	w.requireKept("kv-1", "a majority is 2")

	// The pod that is down may go, which is how it is repaired.
	w.succeeds(w.drain(down))
	w.awaitSuccessor(down)
	assert.Regexp(t, `allowed: dry_run=false pod=kv-2 .*reason="its server is down"`, w.logs("webhook-"))
	require.False(t, drain.ended())
	w.kubectl("uncordon", down.pod.Spec.NodeName)
	w.setDown("kv-2", false)
	w.succeeds(drain)
	w.settle(3)
	w.requireNoHarm()
}
