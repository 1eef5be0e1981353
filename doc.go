// Package autopilot manages the servers of a hashicorp/raft cluster. It adds the servers that the application lists,
// gives them a vote once they are stable, and replaces and removes the ones that fail. A guard checks each step, and
// holds back one that would endanger the quorum. docs/guarantees.md says what that promises.
//
// A new program should begin with package node, which starts a whole server in one call. A program that runs raft
// itself wraps raft's transport and log store in a monitor, and runs an [Autopilot] on every server:
//
//	mon := monitor.Wrap(transport)
//	watched, err := mon.WatchDisk(logs, stable)
//	err = mon.SetIdentity("orders-prod")
//	r, err := raft.NewRaft(conf, fsm, watched, stable, snaps, mon.Transport())
//	pilot, err := autopilot.New(r, delegate, mon)
//	go pilot.Run(ctx) // it acts only while this server leads
//
// The application supplies a [Delegate], which lists the servers and gives the [Config]. It may also supply a
// [Promoter], which says who should vote.
//
// The leader repeats one pass. It observes the cluster as a [State], asks the Promoter for a [Proposal], and takes the
// first [Step] toward it that the guard allows. A step that must wait is a [Hold], which has a rule and a reason. This
// package stores nothing, so a new leader carries on from what it observes.
//
// [Autopilot.State] and [Autopilot.Subscribe] show all of this as it happens, and [Forecast] tells what will happen next.
package autopilot
