package main

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func Example() {
	main()
	// Output:
	// a is a voter of the type voter
	// b is a voter of the type voter
	// c is a non-voter of the type slow-disk
	// d is a voter of the type voter
}

// This is how to try a Delegate and a Promoter on real raft, in virtual time.
func TestSlowDiskNeverReplacesAVoter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inv := &inventory{config: autopilot.DefaultConfig()}
		c := cluster.Start(t, cluster.Options{
			Delegate:  func(*cluster.Node, *cluster.List) autopilot.Delegate { return inv },
			Autopilot: []autopilot.Option{autopilot.WithPromoter(ssdVoters{})},
		})
		assert.Contains(t, c.State().Problem, "not loaded yet")
		for _, n := range c.Nodes() {
			inv.put(string(n.ID), machine{address: string(n.Address), disk: "ssd"})
		}
		victim := string(c.Followers()[0])
		c.Kill(c.Followers()[0])

		inv.put("slow", machine{address: string(c.Add(autopilot.Server{ID: "slow"}).Address), disk: "hdd"})
		time.Sleep(6 * time.Minute)
		assert.Equal(t, []string{"add slow"}, c.Trace())

		inv.put("fast", machine{address: string(c.Add(autopilot.Server{ID: "fast"}).Address), disk: "ssd"})
		time.Sleep(time.Minute)
		assert.Equal(t, []string{"add slow", "add fast", "demote " + victim, "promote fast", "remove " + victim}, c.Trace())
	})
}
