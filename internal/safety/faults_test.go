package safety_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/internal/testkit/racy"
	"github.com/autopilot/autopilot/testing/cluster"
)

// An injection is an event that is taking place, on the servers that have its places now.
type injection struct {
	*simulation
	event
}

func (s *simulation) inject(e event) {
	e.ID, e.Other = s.servers[strings.Index(faultplan.Names, string(e.ID))].ID, s.servers[strings.Index(faultplan.Names, string(e.Other))].ID
	if (injection{s, e}).happen() {
		s.count("event: "+e.Kind, 1)
	}
}

func (in injection) happen() bool {
	c, id := in.c, in.ID
	switch in.Kind {
	case "kill":
		in.kill(id)
	case "kill zone":
		in.kill(in.zoneOf(id)...)
	case "partition":
		side := []raft.ServerID{id}
		if in.WithOther && in.Other != id {
			side = append(side, in.Other)
		}
		in.partition(side)
	case "partition zone":
		in.partition(in.zoneOf(id))
	case "cut":
		in.sever(fmt.Sprintf("cut %s to %s", id, in.Other), func(from, to raft.ServerID) bool { return from == id && to == in.Other && from != to })
	case "slow link":
		in.begin(fault{name: fmt.Sprint("slow link of ", id, " by ", in.Delay), harm: slowLink, on: id, undo: func() { c.Slow(id, 0) }}, slowLink)
		c.Slow(id, in.Delay)
	case "hang disk":
		in.impair(hungDisk, "", c.HangDisk)
	case "fill disk":
		in.impair(fullDisk, "", c.FillDisk)
	case "slow disk":
		in.impair(slowDisk, " by "+in.Delay.String(), func(ids ...raft.ServerID) { c.SlowDisk(in.Delay, ids...) })
	case "stick FSM":
		in.impair(stuckFSM, "", c.StickFSM)
	case "slow FSM":
		in.impair(slowFSM, " by "+in.Delay.String(), func(ids ...raft.ServerID) { c.SlowFSM(in.Delay, ids...) })
	case "join":
		if len(in.servers) == faultplan.MostServers {
			return false
		}
		in.servers = append(in.servers, in.add(in.newServer(len(in.servers))))
		in.log("join %s", in.servers[len(in.servers)-1].ID)
	case "wipe", "move", "reuse", "exchange":
		return in.displace()
	case "distort":
		past, _ := c.List.KnownServers(context.Background()) // a List does not fail
		name := fmt.Sprintf("the list %s [%s %s]", in.Distortion, id, in.Other)
		in.begin(fault{name: name, harm: distorted, undo: func() { in.distort(nil) }}, distorted)
		d := distortions(past, id, in.Other)[in.Distortion]
		require.NotNil(in.t, d, name)
		in.distort(d)
	case "crash", "restart", "heal", "mend", "wipe voter", "depose and wipe":
		in.crashOrWipe()
	case "transfer", "hand over", "remove":
		return in.askByHand()
	default:
		in.configure()
	}
	return true
}

// begin notes a fault, and has it end in due time. It ends the server's faults that it replaces.
func (in injection) begin(f fault, replaces harm) *fault {
	in.truth.mu.Lock()
	f.began = time.Now()
	for _, old := range in.truth.faults {
		if old.ended.IsZero() && old.on == f.on && old.harm&replaces != 0 {
			old.ended = f.began
		}
	}
	in.truth.faults = append(in.truth.faults, &f)
	in.truth.mu.Unlock()
	in.log("%s", f.name)
	in.later(in.At+in.Lasts, func() { in.end(&f) })
	return &f
}

func (s *simulation) end(f *fault) {
	if !f.ended.IsZero() || f.undo == nil { // only this goroutine sets them
		return
	}
	if f.harm == down { // it is down until it has started
		f.undo()
	}
	s.truth.mu.Lock()
	f.ended = time.Now()
	s.truth.mu.Unlock()
	s.log("end of: %s", f.name)
	if f.harm != down {
		f.undo()
	}
	s.relistReturned()
}

func (s *simulation) zoneOf(id raft.ServerID) (ids []raft.ServerID) {
	for _, srv := range s.servers {
		if srv.Tags["zone"] == s.record(id).Tags["zone"] {
			ids = append(ids, srv.ID)
		}
	}
	return ids
}

func (in injection) kill(ids ...raft.ServerID) {
	for _, id := range ids {
		in.begin(fault{name: "kill " + string(id), harm: down, on: id, undo: func() { in.c.Restart(id); in.relist(id) }}, down)
	}
	in.c.Kill(ids...)
	if in.Listed {
		in.c.List.SetStatus(autopilot.StatusFailed, ids...)
	}
}

func (in injection) partition(side []raft.ServerID) {
	in.sever(fmt.Sprint("partition ", side), func(from, to raft.ServerID) bool { return slices.Contains(side, from) != slices.Contains(side, to) })
}

// sever also cuts the links of servers that have yet to join.
func (in injection) sever(name string, severs func(from, to raft.ServerID) bool) {
	each := func(do func(from, to raft.ServerID)) {
		for _, from := range faultplan.Names {
			for _, to := range faultplan.Names {
				if severs(raft.ServerID(from), raft.ServerID(to)) {
					do(raft.ServerID(from), raft.ServerID(to))
				}
			}
		}
	}
	in.begin(fault{name: name, harm: severed, severs: severs, undo: func() {
		others := in.truth.inForce()
		each(func(from, to raft.ServerID) {
			if !slices.ContainsFunc(others, func(f fault) bool { return f.severs != nil && f.severs(from, to) }) {
				in.c.Uncut(from, to)
			}
		})
	}}, 0)
	each(in.c.Cut)
}

// impair gives a disk or an FSM a fault. One in eight hits every server at once.
func (in injection) impair(h harm, detail string, apply func(...raft.ServerID)) {
	ids, replaces, mend := []raft.ServerID{in.ID}, badDisk, func(ids ...raft.ServerID) { in.c.SlowDisk(in.PerWrite, ids...) }
	if in.Everywhere {
		ids = in.ids()
	}
	if h&badFSM != 0 {
		replaces, mend = badFSM, in.c.MendFSM
	}
	for _, id := range ids {
		in.begin(fault{name: fmt.Sprint(in.Kind, " of ", id, detail), harm: h, on: id, undo: func() { mend(id) }}, replaces)
	}
	apply(ids...)
}

// configure is for what an operator decides.
func (in injection) configure() {
	edit, id := in.c.List.Configure, in.ID
	switch in.Kind {
	case "drain":
		drain := func() {
			edit(func(c *autopilot.Config) {
				c.Drained = slices.DeleteFunc(in.ids(), func(id raft.ServerID) bool { return !in.truth.inForce().harm(id, drained) })
			})
		}
		in.begin(fault{name: "drain " + string(id), harm: drained, on: id, undo: drain}, drained)
		drain()
	case "pause":
		in.begin(fault{name: "pause", harm: paused, undo: func() { edit(func(c *autopilot.Config) { c.Paused = in.twin }) }}, paused)
		edit(func(c *autopilot.Config) { c.Paused = true })
	case "prefer":
		in.log("prefer %s", id)
		in.record(id).LeaderPriority = int(in.At.Milliseconds()) + 1 // higher than any before
		in.c.List.Edit(id, func(srv *autopilot.Server) { srv.LeaderPriority = in.record(id).LeaderPriority })
	case "configure":
		to := in.Settings
		in.configured = true
		in.log("configure MinQuorum %d, TargetVoters %d, ZoneTag %q, UpgradeMigration %t, CleanupDeadServers %t",
			to.MinQuorum, to.TargetVoters, to.ZoneTag, to.UpgradeMigration, to.CleanupDeadServers)
		edit(func(c *autopilot.Config) {
			c.MinQuorum, c.TargetVoters, c.ZoneTag = to.MinQuorum, to.TargetVoters, to.ZoneTag
			c.UpgradeMigration, c.CleanupDeadServers = to.UpgradeMigration, to.CleanupDeadServers
		})
	default:
		in.t.Fatalf("there is no event %q", in.Kind)
	}
}

// askByHand asks the leader for a step, and gives it ten seconds. A refusal is as good an answer as any.
func (in injection) askByHand() bool {
	leader := in.leader()
	if leader == nil {
		return false
	}
	r := request{action: autopilot.ActionTransfer, id: in.Other}
	ask := leader.Autopilot.Transfer
	switch in.Kind {
	case "hand over":
		r.id, ask = "", func(ctx context.Context, _ raft.ServerID) error { return leader.Autopilot.HandOver(ctx) }
	case "remove":
		r.action, ask = autopilot.ActionRemove, leader.Autopilot.Remove
		in.mu.Lock()
		in.removed[r.id] = true
		in.mu.Unlock()
	}
	in.log("by hand: %s %s, of %s", in.Kind, r.id, leader.ID)
	answered := in.knows(leader.ID).asked(r)
	go func() {
		ctx, cancel := context.WithTimeout(in.t.Context(), 10*time.Second)
		defer cancel()
		err := ask(ctx, r.id)
		answered()
		in.log("by hand: %s %s has the answer %v", in.Kind, r.id, err)
	}()
	return true
}

// displace takes a server's disk, address or ID for good. Raft cannot survive that for a majority,
// nor a voter's wiped disk, so the fault is skipped where an operator could see it come to that.
func (in injection) displace() bool {
	id, other, leader := in.ID, in.Other, in.leader()
	victims := []raft.ServerID{id}
	if in.Kind == "exchange" {
		victims = append(victims, other)
	}
	if racy.Detector && (in.Kind == "move" || in.Kind == "exchange") || in.Kind == "exchange" && id == other ||
		leader == nil || leader.Raft.CommitIndex() < leader.Raft.LastIndex() {
		return false
	}
	intact := most(membersOf(leader), func(v raft.Server) bool {
		return in.record(v.ID) != nil && in.record(v.ID).Address == v.Address && !slices.Contains(victims, v.ID)
	})
	// A server with an old configuration could still be elected by the vote of one that was wiped.
	votes := slices.ContainsFunc(in.c.Nodes(), func(n *cluster.Node) bool { return slices.Contains(voterIDs(membersOf(n)), id) })
	if !intact || in.Kind == "wipe" && votes {
		return false
	}

	in.taken = append(in.taken, in.At)
	var gone []*fault
	for _, v := range victims {
		f := in.begin(fault{name: fmt.Sprint(in.Kind, " ", victims), harm: down, on: v, undo: func() {}}, down)
		gone, in.displaced[v] = append(gone, f), *f
	}
	at := in.record(id).Address
	in.c.Kill(victims...)
	switch in.Kind {
	case "wipe":
		in.truth.noteWipe(id)
		in.c.Wipe(id)
		in.relist(id)
	case "move":
		in.moveTo(id, "")
	case "exchange":
		in.moveTo(id, in.record(other).Address)
		in.moveTo(other, at)
	case "reuse":
		gone[0].undo, gone = nil, nil
		in.c.List.Drop(id)
		in.heirs++
		heir := in.newServer(slices.Index(in.ids(), id))
		heir.ID, heir.Address = raft.ServerID(faultplan.Names[len(faultplan.Names)-in.heirs]), at
		*in.record(id) = in.add(heir)
		in.log("%s has the address of %s", heir.ID, id)
	}
	for _, f := range gone {
		in.end(f)
	}
	return true
}

func (s *simulation) moveTo(id raft.ServerID, at raft.ServerAddress) {
	s.record(id).Address = s.c.Move(id, at).Address
	s.relist(id)
}
