package scenario_test

import (
	"context"
	"regexp"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestDebugLogFollowsARemovalThroughItsPhases(t *testing.T) {
	var book logBook
	logger := book.logger()
	logger.SetLevel(hclog.Debug)
	hook := func(context.Context, autopilot.Server, []autopilot.Server) error { return nil }
	virtual(t, cluster.Options{Servers: five, Logger: logger, Autopilot: []autopilot.Option{autopilot.WithLeaveHook(hook)}}, func(t *testing.T, c *cluster.Cluster) {
		id := c.Followers()[0]
		c.State()
		c.List.SetStatus(autopilot.StatusLeft, id)
		c.Wait(time.Second, gone(id))
		require.Equal(t, []string{"demote " + string(id), "remove " + string(id)}, c.Trace())

		book.mu.Lock()
		defer book.mu.Unlock()
		var phases []string
		for _, m := range regexp.MustCompile(`(attempt|removal): .*phase=(\S+)`).FindAllStringSubmatch(book.text.String(), -1) {
			if m[2] != "idle" {
				phases = append(phases, m[1]+" "+m[2])
			}
		}
		assert.Equal(t, []string{
			"attempt reading", "attempt proving", "removal unlisting", "attempt calling",
			"attempt reading", "attempt proving", "removal demoting", "attempt submitted",
			"attempt reading", "attempt proving", "removal leave-hook", "attempt calling",
			"attempt reading", "attempt proving", "removal ready", "attempt submitted",
		}, phases)
	})
}
