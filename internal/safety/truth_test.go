package safety_test

import (
	"cmp"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/raftops"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A harm is what a fault does.
type harm uint16

const (
	down harm = 1 << iota
	severed
	slowLink
	hungDisk
	fullDisk
	slowDisk
	stuckFSM
	slowFSM
	emptied // it has a new disk that is not yet filled
	paused  // by an operator
	drained
	distorted

	badDisk  = hungDisk | fullDisk | slowDisk
	badFSM   = stuckFSM | slowFSM
	noStores = down | hungDisk | fullDisk
	anyHarm  = down | slowLink | badDisk | badFSM | emptied // to one server
)

// A fault is one thing that is, or was, wrong.
type fault struct {
	name         string
	harm         harm
	on           raft.ServerID                     // or
	severs       func(from, to raft.ServerID) bool // what is sent this way is lost
	began, ended time.Time
	undo         func() // nil if it is for good
}

// faults is a selection of them, and the cluster as it would be with only these.
type faults []fault

func (fs faults) where(keep func(fault) bool) faults {
	return slices.DeleteFunc(slices.Clone(fs), func(f fault) bool { return !keep(f) })
}

// since returns those that were in force at any moment from t on.
func (fs faults) since(t time.Time) faults {
	return fs.where(func(f fault) bool { return f.ended.IsZero() || !f.ended.Before(t) })
}

// throughout returns those that have been in force from t on.
func (fs faults) throughout(t time.Time) faults {
	return fs.where(func(f fault) bool { return f.ended.IsZero() && !f.began.After(t) })
}

func (fs faults) harm(id raft.ServerID, h harm) bool {
	return slices.ContainsFunc(fs, func(f fault) bool { return f.on == id && f.harm&h != 0 })
}

func (fs faults) part(a, b raft.ServerID) bool {
	return slices.ContainsFunc(fs, func(f fault) bool { return f.severs != nil && (f.severs(a, b) || f.severs(b, a)) })
}

func (fs faults) names() (names []string) {
	for _, f := range fs {
		names = append(names, f.name)
	}
	return slices.Compact(names)
}

// truth is what no leader knows: the faults, and what each disk really holds.
type truth struct {
	mu             sync.Mutex
	faults         []*fault
	writes         map[raft.ServerID][]write
	wiped          map[raft.ServerID][]write // what was on a disk before its last wipe
	proofs         map[raft.ServerID]write   // the entry that each leader last asked for with a barrier
	proving        map[raft.ServerID]write   // the one before, if it was for the same step
	configurations map[raft.ServerID][]configuration
	queues         map[*cluster.Node]time.Time // since when entries have waited for an FSM that has a fault
	disks          map[raft.ServerID]diskRecord
	newest         position  // on any disk, ever
	stepped        time.Time // just before the last step
}

func newTruth() *truth {
	return &truth{
		writes: map[raft.ServerID][]write{}, proofs: map[raft.ServerID]write{}, configurations: map[raft.ServerID][]configuration{},
		disks: map[raft.ServerID]diskRecord{}, wiped: map[raft.ServerID][]write{}, proving: map[raft.ServerID]write{},
	}
}

// A write put the entries up to an index on a disk.
type write struct {
	at          time.Time
	index, term uint64
}

// A configuration is the members that a server went by from some time on.
type configuration struct {
	from    time.Time
	members []raft.Server
}

func (t *truth) history() (fs faults) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, f := range t.faults {
		fs = append(fs, *f)
	}
	return fs
}

func (t *truth) inForce() faults { return t.history().throughout(time.Now()) }

func (t *truth) noteWrite(id raft.ServerID, index, term uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.writes[id] = append(t.writes[id], write{time.Now(), index, term})
	t.fill(id, position{term, index})
}

func (t *truth) noteWipe(id raft.ServerID) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.wiped[id] = t.writes[id]
	delete(t.writes, id)
	delete(t.disks, id)
}

func (w write) compare(o write) int {
	return cmp.Or(cmp.Compare(w.term, o.term), cmp.Compare(w.index, o.index))
}

// lastBefore returns the newest entry that a server had stored before a moment.
func (t *truth) lastBefore(id raft.ServerID, then time.Time) (last write) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, w := range t.writes[id] {
		if w.at.Before(then) && w.compare(last) > 0 {
			last = w
		}
	}
	return last
}

// noteProof is told of each barrier. One is for the FSMs, and the next, once that is committed, for the disks.
func (t *truth) noteProof(leader *cluster.Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	last, next := t.proofs[leader.ID], write{time.Now(), leader.Raft.LastIndex() + 1, leader.Raft.CurrentTerm()}
	t.proofs[leader.ID], t.proving[leader.ID] = next, next
	if last.term == next.term && !lasted(last.at, toProve) && t.stepped.Before(last.at) {
		t.proving[leader.ID] = last
	}
}

// toProve is how long a step may wait for its proof.
const toProve = 2 * autopilot.DefaultStallThreshold

func (t *truth) noteStep() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stepped = time.Now().Add(-1) // the next proof may begin at this instant
}

// proofBegan returns when a leader wrote the entry by which it last tested FSMs.
func (t *truth) proofBegan(leader raft.ServerID) time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.proving[leader].at
}

// proof returns a leader's latest. The first entry that it stored at that very instant, or else the next,
// is the earliest that the autopilot may have taken for it.
func (t *truth) proof(leader raft.ServerID) (p write, earliest uint64) {
	t.mu.Lock()
	p = t.proofs[leader]
	t.mu.Unlock()
	return p, t.lastBefore(leader, p.at).index + 1
}

// holders returns since when each of the members has had an entry on its disk or, if evenWiped, had it before a wipe.
func (t *truth) holders(members []raft.Server, index, term uint64, evenWiped bool) map[raft.ServerID]time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	stored := map[raft.ServerID]time.Time{}
	for _, m := range members {
		writes := t.writes[m.ID]
		if evenWiped {
			writes = slices.Concat(t.wiped[m.ID], writes)
		}
		if i := slices.IndexFunc(writes, func(w write) bool { return w.term == term && w.index >= index }); i >= 0 {
			stored[m.ID] = writes[i].at
		}
	}
	return stored
}

func (t *truth) noteConfigurations(nodes []*cluster.Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, n := range nodes {
		if past, members := t.configurations[n.ID], membersOf(n); len(past) == 0 || !slices.Equal(past[len(past)-1].members, members) {
			t.configurations[n.ID] = append(past, configuration{time.Now(), members})
		}
	}
}

// configurationsSince returns those that a server has gone by at any moment from then on.
func (t *truth) configurationsSince(id raft.ServerID, then time.Time) (all [][]raft.Server) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, c := range slices.Backward(t.configurations[id]) {
		all = append(all, c.members)
		if c.from.Before(then) {
			break
		}
	}
	return all
}

func (t *truth) noteQueues(nodes []*cluster.Node) {
	now, queues := t.inForce(), map[*cluster.Node]time.Time{}
	for _, n := range nodes {
		if n.Up() && now.harm(n.ID, badFSM) {
			queues[n] = while(stat(n, "fsm_pending") > 0, t.queuedSince(n))
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.queues = queues
}

func (t *truth) queuedSince(n *cluster.Node) time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.queues[n]
}

func stat(n *cluster.Node, name string) uint64 {
	value, _ := strconv.ParseUint(n.Raft.Stats()[name], 10, 64) // raft has written it
	return value
}

// while returns since when a condition has held, or zero if it does not.
func while(holds bool, since time.Time) time.Time {
	switch {
	case !holds:
		return time.Time{}
	case since.IsZero():
		return time.Now()
	}
	return since
}

func lasted(since time.Time, d time.Duration) bool { return !since.IsZero() && time.Since(since) >= d }

func membersOf(n *cluster.Node) []raft.Server {
	return n.Raft.GetConfiguration().Configuration().Servers
}

func votersOf(members []raft.Server) []raft.Server {
	return slices.DeleteFunc(slices.Clone(members), func(m raft.Server) bool { return m.Suffrage != raft.Voter })
}

func voterIDs(members []raft.Server) []raft.ServerID {
	return slices.Sorted(slices.Values(raftops.Voters(members)))
}

// most reports whether a majority of the voters meets a condition.
func most(members []raft.Server, met func(raft.Server) bool) bool {
	voters := votersOf(members)
	return 2*len(slices.DeleteFunc(slices.Clone(voters), func(v raft.Server) bool { return !met(v) })) > len(voters)
}

// leaders returns the servers that take themselves for the leader.
func (s *simulation) leaders() []*cluster.Node {
	return slices.DeleteFunc(s.c.Nodes(), func(n *cluster.Node) bool { return !n.Up() || n.Raft.State() != raft.Leader })
}

func (s *simulation) leader() (leader *cluster.Node) {
	for _, n := range s.leaders() {
		if leader == nil || n.Raft.CurrentTerm() > leader.Raft.CurrentTerm() {
			leader = n
		}
	}
	return leader
}

// canLead reports whether, under some faults, a server reaches a majority of the voters, and neither it
// nor they have any of the harms.
func (s *simulation) canLead(id raft.ServerID, members []raft.Server, fs faults, h harm) bool {
	return !fs.harm(id, h) && most(members, func(v raft.Server) bool {
		return v.ID == id || !fs.harm(v.ID, h) && !fs.part(id, v.ID) && s.addressed(v, fs)
	})
}

// addressed reports whether a member is where raft has it. One that is on the move has a fault that says so.
func (s *simulation) addressed(m raft.Server, fs faults) bool {
	return s.c.Node(m.ID).Address == m.Address && !fs.harm(m.ID, down)
}

// works reports whether some voter could lead.
func (s *simulation) works(members []raft.Server, fs faults, h harm) bool {
	return slices.ContainsFunc(votersOf(members), func(v raft.Server) bool { return s.canLead(v.ID, members, fs, h) })
}
