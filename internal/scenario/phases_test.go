package scenario_test

import (
	"context"
	"fmt"
	"regexp"
	"sync"
	"sync/atomic"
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

// A stallingLogger calls stall on the line that says that an attempt has entered a phase.
type stallingLogger struct {
	hclog.Logger
	phase string
	stall func()
}

func (l stallingLogger) Named(string) hclog.Logger { return l }

func (l stallingLogger) Debug(_ string, args ...any) {
	if fmt.Sprint(args[len(args)-1]) == l.phase {
		l.stall()
	}
}

func TestLoggerThatBlocksInAnyPhaseLetsNoOldPlanReachRaft(t *testing.T) {
	for _, phase := range []string{"reading", "proving", "submitted"} {
		t.Run(phase, func(t *testing.T) {
			var (
				running atomic.Pointer[cluster.Cluster]
				once    sync.Once
			)
			logger := stallingLogger{hclog.NewNullLogger(), phase, func() {
				once.Do(func() {
					running.Load().Kill(running.Load().Followers()[1])
					time.Sleep(5 * time.Second)
				})
			}}
			virtual(t, cluster.Options{Logger: logger, Config: func(c *autopilot.Config) { c.MinQuorum = 2 }}, func(t *testing.T, c *cluster.Cluster) {
				running.Store(c)
				id := c.Followers()[0]
				c.Wait(time.Minute, allStable)
				c.List.Edit(id, func(s *autopilot.Server) { s.ReadReplica = true })
				time.Sleep(10 * time.Second)
				assert.Empty(t, c.Trace(), "the other follower has died, so the cluster needs this vote")
				assert.NoError(t, c.Apply(nil))
			})
		})
	}
}
