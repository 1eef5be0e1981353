package monitor_test

import (
	"fmt"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/monitor"
)

func ExampleWrap() {
	_, transport := raft.NewInmemTransport("a:8300")
	mon := monitor.Wrap(transport) // give mon to autopilot.New, and its Transport to raft
	mon.InMemory()                 // stores on a disk need WatchDisk

	conf, store := raft.DefaultConfig(), raft.NewInmemStore()
	conf.LocalID, conf.Logger = "a", hclog.NewNullLogger()
	r, err := raft.NewRaft(conf, new(raft.MockFSM), store, store, raft.NewInmemSnapshotStore(), mon.Transport())
	if err != nil {
		panic(err)
	}
	defer func() { _ = r.Shutdown().Error() }() // which closes the transport too
	fmt.Println(r)
	// Output: Node at a:8300 [Follower]
}
