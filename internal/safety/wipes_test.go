package safety_test

import (
	"cmp"
	"flag"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/testing/cluster"
)

var (
	wipeSchedules = flag.Int("wipes", quickSchedules()/2, "how many schedules of wiped disks to run")
	unwatched     = flag.Bool("unwatched", false, "run those without WatchDisk, to see them fail")
)

// TestWipes crashes servers from the moment of their bootstrap, hangs their disks, cuts them off, and wipes
// them under their old IDs. It spares only the last voter that has the acknowledged writes.
func TestWipes(t *testing.T) { judgeSeeds(t, *wipeSchedules, faultplan.DrawWipes) }

// A position is an entry in a log. A log whose last entry is at or after a committed one has that one.
type position struct{ term, index uint64 }

func (p position) reaches(q position) bool { return p.term >= q.term && p.index >= q.index }

func (p position) compare(q position) int {
	return cmp.Or(cmp.Compare(p.term, q.term), cmp.Compare(p.index, q.index))
}

// A diskRecord is what a disk really has. The judge goes by this, and not by what a server says of itself.
type diskRecord struct {
	last position
	// A new disk is filled once it has gone past the end of a leader's log, as that was when it began to get it.
	goal    position
	reached bool
	filled  bool
}

// fill notes what a disk has stored. The caller has the lock.
func (t *truth) fill(id raft.ServerID, at position) {
	d := t.disks[id]
	if at.compare(d.last) <= 0 { // a snapshot of its own is older
		return
	}
	if at.compare(t.newest) > 0 {
		t.newest = at
	}
	if d.goal.term < t.newest.term {
		d.goal, d.reached = t.newest, false
	}
	d.filled = d.filled || d.reached
	d.last, d.reached = at, at.term > 1 && at.reaches(d.goal)
	t.disks[id] = d
}

func (t *truth) diskRecords() map[raft.ServerID]diskRecord {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.disks)
}

// bootUnformed returns before there is a leader, so that faults can hit the first election.
func (s *simulation) bootUnformed() {
	keep := uint64(10)
	if s.Saturated {
		keep = 500
	}
	s.startCluster(cluster.Options{
		Unformed: true, UnwatchedDisks: *unwatched,
		Config: func(c *autopilot.Config) {
			c.MinQuorum, c.TargetVoters, c.ServerStabilizationTime, c.Paused = s.Voters, s.Voters, time.Second, s.twin
		},
		Raft: func(c *raft.Config) {
			c.CommitTimeout, c.MaxAppendEntries, c.PreVoteDisabled = 500*time.Millisecond, 8, s.NoPreVote
			if s.Compacts {
				c.SnapshotInterval, c.SnapshotThreshold, c.TrailingLogs = 2*time.Second, 2*keep, keep
			}
		},
	})
	s.members = membersOf(s.c.Node("a"))
	for range s.Standbys {
		s.servers = append(s.servers, s.add(s.newServer(len(s.servers))))
	}
	s.c.SlowDisk(s.PerWrite)
	for _, id := range s.ids() {
		s.beginEmptiness(id)
	}
}

func (s *simulation) beginEmptiness(id raft.ServerID) {
	s.truth.mu.Lock()
	defer s.truth.mu.Unlock()
	s.truth.faults = append(s.truth.faults, &fault{name: "empty disk of " + string(id), harm: emptied, on: id, began: time.Now(), undo: func() {}})
}

func (s *simulation) endEmptiness() {
	disks := s.truth.diskRecords()
	s.endFaults(func(f *fault) bool { return f.harm == emptied && disks[f.on].filled })
}

func (s *simulation) endFaults(which func(*fault) bool) {
	s.truth.mu.Lock()
	all := slices.Clone(s.truth.faults)
	s.truth.mu.Unlock()
	for _, f := range all {
		if which(f) {
			s.end(f)
		}
	}
}

// crashOrWipe has the events that only the family wipedVoters has.
func (in injection) crashOrWipe() {
	isDown := func(f *fault) bool { return f.harm == down && f.on == in.ID }
	switch in.Kind {
	case "crash":
		in.kill(in.ids()...)
		in.endFaults(isDown)
	case "restart":
		in.kill(in.ID)
		in.endFaults(isDown)
	case "heal":
		in.heal()
	case "mend":
		in.endFaults(func(f *fault) bool { return f.harm != emptied && !isDown(f) })
	case "wipe voter":
		in.wipe()
	case "depose and wipe":
		in.deposeAndWipe()
	}
}

func (s *simulation) heal() { s.endFaults(func(f *fault) bool { return f.harm == severed }) }

// deposeAndWipe leaves a leader that does not know that it has been deposed, as its loop is blocked, with a
// wiped server and without its successor.
func (in injection) deposeAndWipe() {
	old := in
	if leaders := in.leaders(); len(leaders) > 0 {
		old.ID = leaders[0].ID
	}
	old.Kind = "hang disk"
	old.happen()
	in.later(in.At+250*time.Millisecond, func() { in.partition([]raft.ServerID{old.ID}) })
	in.later(in.At+faultplan.ToDepose, func() {
		for _, n := range in.leaders() {
			if n.ID != old.ID {
				in.kill(n.ID)
			}
		}
		if in.ID != old.ID {
			in.wipe()
		}
	})
	in.later(in.At+faultplan.ToDepose+faultplan.ToSettle+time.Millisecond, in.heal)
	in.later(in.At+faultplan.ToDepose+faultplan.ToSettle+faultplan.ToMislead, func() { in.endFaults(func(f *fault) bool { return f.harm == hungDisk && f.on == old.ID }) })
}

// wipe kills a server, and starts it with an empty disk if another voter has every acknowledged write.
func (in injection) wipe() {
	id := in.ID
	in.kill(id)
	in.later(time.Since(in.start)+faultplan.ToSettle, func() {
		voters, disks := voterIDs(membersOf(in.mostRecent(id))), in.truth.diskRecords()
		_, acknowledged := in.client.acknowledgedWrites()
		spare := slices.ContainsFunc(voters, func(v raft.ServerID) bool { return v != id && disks[v].last.reaches(acknowledged) })
		empty := slices.DeleteFunc(slices.Clone(voters), func(v raft.ServerID) bool { return v != id && disks[v].filled })
		if !spare || in.Careful && 2*len(empty) >= len(voters) {
			return
		}
		in.log("wipe %s", id)
		in.count("disks wiped", 1)
		in.taken = append(in.taken, in.At)
		in.beginEmptiness(id)
		in.endFaults(func(f *fault) bool {
			if f.harm == down && f.on == id && f.ended.IsZero() {
				f.undo = func() { in.truth.noteWipe(id); in.c.Wipe(id) }
				return true
			}
			return false
		})
	})
}

// mostRecent returns the node with the most recent log, of all but one.
func (s *simulation) mostRecent(but raft.ServerID) *cluster.Node {
	disks, nodes := s.truth.diskRecords(), slices.DeleteFunc(s.c.Nodes(), func(n *cluster.Node) bool { return n.ID == but })
	return slices.MaxFunc(nodes, func(a, b *cluster.Node) int { return disks[a.ID].last.compare(disks[b.ID].last) })
}

// recoverFromWipes gives the cluster a minute to write again, follows the runbook if it does not, and checks every FSM.
func (s *simulation) recoverFromWipes() {
	s.runUntil(s.FaultsEnd + 10*time.Second)
	for lasted(s.client.waitingSince(), time.Second) && time.Since(s.start) < s.FaultsEnd+70*time.Second {
		s.runUntil(time.Since(s.start) + time.Second)
	}
	stuck := lasted(s.client.waitingSince(), time.Second)
	s.client.stopped.Store(true)
	time.Sleep(2 * time.Second)
	if stuck {
		s.count("ended: "+s.whyNoLeader(), 1)
		s.recovering.Store(true)
		s.log("recover %s", s.c.Recover(s.mostRecent("").ID).ID)
	} else {
		s.count("ended: with a leader", 1)
	}
	s.checkFSMs()
}

// whyNoLeader fails the test unless the disks show one of the two causes that docs/guarantees.md names.
func (s *simulation) whyNoLeader() string {
	require.NotEmpty(s.t, s.taken, "no disk was wiped, and there is no leader\n%s", s.c)
	disks, voters := s.truth.diskRecords(), voterIDs(membersOf(s.mostRecent("")))
	filled := slices.DeleteFunc(slices.Clone(voters), func(id raft.ServerID) bool { return !disks[id].filled })
	if 2*len(filled) <= len(voters) {
		return "with a recovery, as half of the voters were empty"
	}
	informed := slices.DeleteFunc(slices.Clone(filled), func(id raft.ServerID) bool {
		return !slices.Equal(voterIDs(membersOf(s.c.Node(id))), voters)
	})
	require.True(s.t, len(filled) < len(voters) && 2*len(informed) <= len(voters),
		"there is no leader, though of the voters %s, %s are not empty, and %s know these voters\n%s", voters, filled, informed, s.c)
	return "with a recovery, as a voter was wiped before a change of votes had reached the others"
}

// checkFSMs requires a leader, and the same entries on every server, with every acknowledged write.
func (s *simulation) checkFSMs() {
	s.c.Wait(5*time.Minute, func(state autopilot.State) bool {
		return !slices.ContainsFunc(state.Servers, func(srv autopilot.ServerState) bool { return !srv.Healthy || srv.Lag > 0 })
	})
	time.Sleep(3 * time.Second) // for the commit index to reach them
	first := s.c.Leader().FSM.(*raft.MockFSM).Logs()
	applied := map[string]bool{}
	for _, command := range first {
		applied[string(command)] = true
	}
	acknowledged, _ := s.client.acknowledgedWrites()
	s.count("acknowledged writes", len(acknowledged))
	require.Empty(s.t, slices.DeleteFunc(acknowledged, func(command string) bool { return applied[command] }), "writes were lost")
	for _, n := range s.c.Nodes() {
		own, same := n.FSM.(*raft.MockFSM).Logs(), 0
		for same < min(len(own), len(first)) && slices.Equal(own[same], first[same]) {
			same++
		}
		require.True(s.t, same == len(own) && same == len(first), "after %d entries, the FSM of %s has %s and the leader's %s",
			same, n.ID, own[same:min(len(own), same+9)], first[same:min(len(first), same+9)])
	}
}
