// Package autopilot has the API of github.com/hashicorp/raft-autopilot v0.3.0 on top of this
// module's core. It has that package's name too, so a program switches by changing its import line:
//
//	import autopilot "github.com/autopilot/autopilot/compat"
//
// The program keeps its [ApplicationIntegration], its [Promoter] and its calls:
//
//	pilot := autopilot.New(r, delegate)
//	pilot.Start(ctx)
//	err := pilot.AddServer(&autopilot.Server{ID: "d", Address: "10.0.0.4:8300"})
//	<-pilot.Stop()
//
// This package shows the core the application's list as a Delegate, its statistics as a Monitor and
// the changes that its Promoter wants as a Proposal. So whatever the autopilot decides passes the
// core's guard. [Autopilot.AddServer] and [Autopilot.RemoveServer] are the application's decisions, and
// are refused only if they would leave no working majority or take the address of a server that
// answers. The log and the errors give the reasons.
//
// Three of the new names lead on to the rest of the module. [WithMonitor] takes health from raft's
// own traffic. [Autopilot.Core] has the Holds and forecasts, and with [Autopilot.ConfigStore] it is
// all that the operator handler needs.
//
// docs/switching.md has the steps, and the README beside this package every difference in behaviour.
package autopilot
