// Package autopilot manages the membership of a hashicorp/raft cluster. It adds the servers that
// the application lists, gives them a vote once they are stable, and prunes stale and failed ones,
// under a guard: no vote moves until a majority of those that will vote has just stored an entry. A
// server that fails after that can still take the quorum with it; docs/safety.md has the limits.
//
//	mon := monitor.Wrap(transport)
//	watched, err := mon.WatchDisk(logs, stable)
//	err = mon.SetIdentity("orders-prod")
//	r, err := raft.NewRaft(conf, fsm, watched, stable, snaps, mon.Transport())
//	pilot, err := autopilot.New(r, delegate, mon)
//	go pilot.Run(ctx) // on every server; it acts only while this one leads
//
// The application supplies a [Delegate], which lists the servers and holds the [Config], and may
// supply a [Promoter], which says who should vote. The leader then repeats one pass: it observes
// the cluster as a [State], asks the Promoter for a [Proposal], plans the first [Step] toward it
// that the guard allows, and executes that step by compare-and-set. What it may not do is a [Hold],
// with the rule and the reason. The autopilot stores nothing: a new leader carries on by looking.
//
// [Autopilot.State] and [Autopilot.Subscribe] show all of this as it happens, and [Forecast] runs
// the same planner ahead of time.
package autopilot
