package safety_test

import (
	"context"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A quorumWatch follows the truth that no leader knows: whether some voter of the latest
// configuration is up and connected to a majority. It finds a cause for each time that ends.
type quorumWatch struct {
	members          []raft.Server
	before           []raft.Server // the latest change of votes
	held, heldBefore bool
	swapping         bool // the latest change took a vote that MinQuorum needs
	lastFault        time.Time
}

func (s *simulation) leader() (leader *cluster.Node) {
	for _, n := range s.c.Nodes() {
		if n.Up() && n.Raft.State() == raft.Leader && (leader == nil || n.Raft.CurrentTerm() > leader.Raft.CurrentTerm()) {
			leader = n
		}
	}
	return leader
}

func (s *simulation) hasQuorum(members []raft.Server) bool {
	voters := slices.DeleteFunc(slices.Clone(members), func(m raft.Server) bool { return m.Suffrage != raft.Voter })
	return slices.ContainsFunc(voters, func(candidate raft.Server) bool {
		votes := 0
		for _, v := range voters {
			if v == candidate && s.c.Node(v.ID).Up() || s.c.Connected(candidate.ID, v.ID) && s.c.Node(v.ID).Address == v.Address {
				votes++
			}
		}
		return 2*votes > len(voters)
	})
}

// watchQuorum looks at the cluster after a fault.
func (s *simulation) watchQuorum() {
	s.mu.Lock()
	q := &s.quorum
	if leader := s.leader(); leader != nil {
		q.members = leader.Raft.GetConfiguration().Configuration().Servers
	}
	held, heldBefore, cause := s.hasQuorum(q.members), s.hasQuorum(q.before), ""
	switch {
	case held && q.heldBefore && !heldBefore:
		s.totals.add("quorum kept, where the voters before the last change would have lost it", 1)
	case held || !q.held:
	case heldBefore && q.swapping:
		cause = "a fault came while a vote that MinQuorum needs was on its way to another server"
	case heldBefore && len(voterIDs(q.members)) < 3:
		cause = "a fault hit a cluster that a MinQuorum of 1 or 2 had allowed to shrink"
	case heldBefore:
		cause = "faults took a majority of the voters, and would have spared those before the last change"
	default:
		cause = "faults took a majority, with or without the last change"
	}
	q.held, q.heldBefore, q.lastFault = held, heldBefore, time.Now()
	s.mu.Unlock()
	s.lost(cause)
}

// watchChange looks at the cluster as a change will leave it.
func (s *simulation) watchChange(ch cluster.Change, members []raft.Server) {
	after := slices.Clone(members)
	switch i := slices.IndexFunc(after, func(m raft.Server) bool { return m.ID == ch.ID }); {
	case i < 0 || ch.Action == autopilot.ActionTransfer:
		return
	case ch.Action == autopilot.ActionPromote:
		after[i].Suffrage = raft.Voter
	case ch.Action == autopilot.ActionReaddress:
		after[i].Address = ch.Address
	default:
		after[i].Suffrage = raft.Nonvoter
	}

	s.mu.Lock()
	q := &s.quorum
	held, cause, blameless := s.hasQuorum(after), "", true
	switch {
	case held || !s.hasQuorum(members):
	case time.Since(q.lastFault) <= threshold:
		cause = "a change and a fault crossed: the fault came after the replies that the change relied on"
	default:
		cause, blameless = "A CHANGE ALONE", false
	}
	if !slices.Equal(voterIDs(members), voterIDs(after)) {
		config, _ := s.c.List.Config(context.Background())
		q.before, q.heldBefore = members, s.hasQuorum(members)
		q.swapping = ch.Action != autopilot.ActionPromote && len(voterIDs(after)) < config.MinQuorum
	}
	q.members, q.held = after, held
	s.mu.Unlock()
	if s.lost(cause); !blameless {
		s.t.Errorf("%s: %s cost the quorum", ch.By, ch)
	}
}

func (s *simulation) lost(cause string) {
	if cause != "" {
		s.log("QUORUM LOST: %s", cause)
		s.totals.add("quorum lost: "+cause, 1)
	}
}

// stranded reports whether a voter was destroyed or moved before the last change of votes had reached the
// others, so that none of them can be elected. Raft grants no vote to a server that is no voter in
// the granter's own configuration, or whose log is shorter.
func (s *simulation) stranded() bool {
	destroyed := false
	for _, id := range s.ids() {
		candidate := s.c.Node(id).Raft
		members, votes := candidate.GetConfiguration().Configuration().Servers, 0
		voters := voterIDs(members)
		for _, v := range voters {
			if v != id && !slices.Contains(members, raft.Server{ID: v, Address: s.truth[v].Address}) {
				destroyed = true
				continue
			}
			r := s.c.Node(v).Raft
			if slices.Contains(voterIDs(r.GetConfiguration().Configuration().Servers), id) && r.LastIndex() <= candidate.LastIndex() {
				votes++
			}
		}
		if slices.Contains(voters, id) && 2*votes > len(voters) {
			return false
		}
	}
	return destroyed
}
