//go:build linux

package scenario

import (
	"context"
	"fmt"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

func (w *world) scale(replicas int) {
	w.t.Helper()
	w.inKV("scale", "statefulset/kv", fmt.Sprint("--replicas=", replicas))
}

func deployFive(t *testing.T) *world {
	w := deployKV(t, 5)
	w.scale(5)
	w.settle(5)
	return w
}

func TestScalingFromFiveToThreeAndBack(t *testing.T) {
	w := deployFive(t)
	fourth, fifth := w.pod("kv-3").id, w.pod("kv-4").id
	w.steer("a server that is to go leads", func(ctx context.Context, c operator.Client) error { return c.Transfer(ctx, fifth) })
	w.scale(3)
	state := w.settle(3)
	assert.ElementsMatch(t, []raft.ServerID{fourth, fifth}, state.Config.Retired)
	w.requireNoHarm()
	_, _, stops := w.witness.seen()
	assert.ElementsMatch(t, []stop{{id: fifth, seen: true}, {id: fourth, seen: true}}, stops, "each had been removed before its pod was stopped")

	// Their volumes have stayed, so they return under the IDs that are retired.
	w.scale(5)
	state = w.settle(5)
	assert.Empty(t, state.Config.Retired)
	assert.Equal(t, fifth, w.pod("kv-4").id)
	w.requireNoHarm()
}

func TestScalingFromFiveToTwoStopsAtMinQuorum(t *testing.T) {
	w := deployFive(t)
	w.scale(2)
	advice := "MinQuorum is 3, and scaling down would leave 2 to vote; scale kv up again, or lower it with `autopilot config set min_quorum=2`"
	w.awaitRefusal("kv-2", advice)
	w.settle(3)
	w.requireKept("kv-2", advice)
	assert.Len(t, w.state().Config.Retired, 2)
	w.requireNoHarm()

	w.await("the advice is taken", func(c *assert.CollectT) {
		cli, err := w.start("autopilot", []string{"AUTOPILOT_ADDR=" + w.pod("kv-0").ip + ":8500", "AUTOPILOT_TOKEN=" + w.token},
			plane.path("image/autopilot"), "config", "set", "min_quorum=2")
		require.NoError(c, err)
		<-cli.done
		assert.True(c, cli.cmd.ProcessState.Success(), cli.output())
	})
	w.nudge()
	w.settle(2)
	w.requireKept("kv-0", "a majority is 2; to override this")
	w.requireNoHarm()
	w.requireLeastRBAC(w.webhookNamespace(), "webhook", w.webhookNamespace())
}

// A pause holds the first removal, which shows that no second one begins.
func TestScalingDownGoesOneAtATimeAndCanBeCalledOff(t *testing.T) {
	w := deployFive(t)
	w.steer("it is paused", func(ctx context.Context, c operator.Client) error { return c.Pause(ctx) })
	fifth, byHand := w.pod("kv-4").id, w.pod("kv-0").id
	w.scale(3)
	w.awaitRefusal("kv-4", "is retired, and has yet to be removed.*paused")
	w.requireKept("kv-3", "one at a time, and that of kv-4 is first")
	assert.Equal(t, []raft.ServerID{fifth}, w.state().Config.Retired)

	w.steer("an operator retires another", func(ctx context.Context, c operator.Client) error { return c.Retire(ctx, byHand) })
	w.scale(5)
	w.awaitState("only the webhook's own retirement is undone", func(c *assert.CollectT, state autopilot.State) {
		assert.Equal(c, []raft.ServerID{byHand}, state.Config.Retired)
	})
	w.requireNoHarm()
}

// Once it has gone, the server of kv-4 would leave two of four voters running.
func TestScalingDownWaitsWhileItWouldCostTheQuorum(t *testing.T) {
	w := deployFive(t)
	w.crash("kv-0")
	w.crash("kv-1")
	w.scale(3)
	w.awaitRefusal("kv-4", "is retired, and has yet to be removed.*live-quorum")
	w.requireNoHarm()
	w.setDown("kv-0", false)
	w.setDown("kv-1", false)
	w.settle(3)
	w.requireNoHarm()
}

func TestScalingDownCostsTheQuorumWithoutTheWebhook(t *testing.T) {
	w := deployFive(t)
	w.removeWebhook()
	w.inKV("create", "poddisruptionbudget", "kv", "--selector=app=kv", "--max-unavailable=1")
	w.scale(2)
	w.requireQuorumLost()
}
