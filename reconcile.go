package autopilot

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// A decision is what the planner makes of one State.
type decision struct {
	step      Step          // the next step; its Action is empty if there is none
	successor raft.ServerID // for a swap, the server to promote straight after the step
	givesWay  bool          // the step is that of a leader that cannot serve
	holds     []Hold
	deadline  time.Time // when the decision may change by time alone; zero if never
}

// steps returns the step and, for a swap, its second half.
func (d *decision) steps() []Step {
	if d.successor == "" {
		return []Step{d.step}
	}
	reason := fmt.Sprintf("it is stable and takes over the vote of %s", d.step.ID)
	return []Step{d.step, {Action: ActionPromote, ID: d.successor, Reason: reason}}
}

// planner holds one run of reconcile.
type planner struct {
	voterRegistry
	decision
	upgrade   Upgrade
	proposed  []bool // by position in state.Servers: the proposal has it vote
	kept      []raft.ServerID
	keptUntil map[raft.ServerID]time.Time
}

// reconcile returns the first step that the guard allows, and all that it holds. It is pure: the
// loop, Forecast and the command line share it, and there is no other copy of the rules.
func reconcile(s *State, proposal Proposal) decision {
	p := newPlanner(s, proposal)
	p.keepVotes()
	p.giveWay()
	p.addAndReaddress()
	p.moveVotes()
	p.moveLeadership(proposal.Leader)
	p.removeRetired()
	p.prune()
	return p.finish()
}

func newPlanner(s *State, proposal Proposal) *planner {
	p := &planner{voterRegistry: newVoterRegistry(s), upgrade: proposal.Upgrade, kept: proposal.Keep, keptUntil: proposal.KeepUntil}
	p.proposed = make([]bool, len(s.Servers))
	p.holds = make([]Hold, 0, p.unhealthy) // most of those are held for something
	p.readProposal(proposal.Voters)
	p.nextVoter = p.findNextVoter
	return p
}

// findNextVoter returns a non-voter that is on its way to a vote, or nil.
func (p *planner) findNextVoter() *ServerState {
	for i := range p.state.Servers {
		if srv := &p.state.Servers[i]; !srv.voter() && srv.Healthy && srv.Eligible && !srv.Draining && !srv.Leaving &&
			(p.proposed[i] || !srv.Stable || srv.Reserved) {
			return srv
		}
	}
	return nil
}

// readProposal marks the proposed voters. A proposal that nobody could serve is set aside whole.
func (p *planner) readProposal(voters []raft.ServerID) {
	servers, usable, i := p.state.Servers, false, -1
	for _, id := range voters {
		i = p.state.indexAfter(i, id)
		if i < 0 {
			p.note(Hold{Action: ActionPromote, ID: id, Rule: RuleBadProposal,
				Reason: "the Promoter wants it to vote, but it is neither listed nor a member"})
			continue
		}
		p.proposed[i] = true
		usable = usable || (servers[i].Responsive || id == p.state.Leader && servers[i].Stalled) && servers[i].potentialVoter()
	}
	if usable {
		return
	}
	p.note(Hold{Action: ActionDemote, ID: p.state.Leader, Rule: RuleBadProposal,
		Reason: "the Promoter wants no responsive server that may vote, so every voter stays"})
	for i := range servers {
		p.proposed[i] = p.proposed[i] || servers[i].voter()
	}
}

// removeRetired comes after moveVotes, which gives a retired server's vote to any that can replace it.
func (p *planner) removeRetired() {
	for _, id := range p.state.Config.Retired {
		if srv := p.state.find(id); srv != nil && srv.member() && !srv.Superseded && id != p.state.Leader {
			if m := (move{action: ActionRemove, server: srv}); p.mayRemove(m) {
				p.take(m, "it is retired")
			}
		}
	}
}

// mayRemove is passes for a removal, which also waits until a new leader knows which voters work. It might
// otherwise give up a vote that is needed, or overtake a step that is held only until the first replies are in.
func (p *planner) mayRemove(m move) bool {
	if !p.passes(m) {
		return false
	}
	if p.state.Time.Before(p.votersWatched) {
		h := m.hold(RuleGrace, "this leader has watched another voter for less than LastContactThreshold")
		h.Until = p.votersWatched
		p.note(h)
		return false
	}
	return true
}

// pruneClass returns a server's place in the order of pruning, or 0 if it stays. Non-voters go
// first, as they cannot affect the quorum; stale before failed, as the application has let them go.
func pruneClass(srv *ServerState) int {
	switch voter := srv.voter() || srv.HadVote; {
	case !srv.member() || !srv.Stale && !srv.Failed:
		return 0
	case srv.Stale && !voter:
		return 1
	case srv.Stale:
		return 2
	case !voter:
		return 3
	default:
		return 4
	}
}

// prune removes stale and failed servers. Within a class the unresponsive go first, so that a
// working server is the one kept when MinQuorum allows only some to go.
func (p *planner) prune() {
	var due []*ServerState
	for i := range p.state.Servers {
		srv := &p.state.Servers[i]
		// Silence says nothing yet of a joiner, or of a server that has not been asked where it now is.
		unheard := srv.wanted() && (p.state.watchedTooBriefly(srv) || srv.claimsAddress())
		if pruneClass(srv) > 0 && !unheard && !srv.Superseded && !srv.Retired && srv.ID != p.state.Leader {
			due = append(due, srv)
		}
	}
	slices.SortStableFunc(due, pruningOrder)
	for _, srv := range due {
		if m := (move{action: ActionRemove, server: srv}); p.mayRemove(m) {
			p.take(m, whyPruned(&p.state.Config, srv))
		}
	}
}

func pruningOrder(a, b *ServerState) int {
	return cmp.Or(pruneClass(a)-pruneClass(b), unresponsiveFirst(a, b))
}

func whyPruned(c *Config, srv *ServerState) string {
	switch {
	case srv.Stale:
		return "it is stale: it has been missing from the list for StaleGrace"
	case srv.Status == StatusLeft:
		return "it is listed as left"
	default:
		_, name := c.deadThreshold(srv)
		return "it has failed: it has been silent for " + name
	}
}

const listedTwice = "the list has two live records for it that disagree; drop one"

// firstHold returns what holds m: a rule of the guard, or trouble with that one server.
func (p *planner) firstHold(m move) (Hold, bool) {
	if m.server.ListConflict && m.successor == nil && !m.byHand {
		return m.hold(RuleListConflict, listedTwice), true
	}
	if m.server.AwaitsRequest {
		return m.hold(RuleOnRequest, "it is listed, but servers join only on request; have the application add it"), true
	}
	if m.prunes() && slices.Contains(p.kept, m.server.ID) {
		return m.hold(RuleKept, "the Promoter wants it kept; if it is gone for good, remove it by hand"), true
	}
	if until := p.keptUntil[m.server.ID]; m.prunes() && p.state.Time.Before(until) {
		h := m.hold(RuleGrace, "it has been given a longer grace than the Config's")
		h.Until = until
		return h, true
	}
	if h, held := p.check(m); held {
		return h, true
	}
	if m.parting {
		return Hold{}, false // the back-off of a failed transfer may be minutes, and HandOver has its own
	}
	return p.blocked(m)
}

// blocked returns the entry of State.Blocked that holds m, be it for every server or for this one.
func (p *planner) blocked(m move) (Hold, bool) {
	s := p.state
	if len(s.Blocked) == 0 {
		return Hold{}, false
	}
	for _, id := range [...]raft.ServerID{"", m.server.ID} {
		i, _ := slices.BinarySearchFunc(s.Blocked, Hold{ID: id, Action: m.action}, compareHolds)
		for ; i < len(s.Blocked) && s.Blocked[i].ID == id && s.Blocked[i].Action == m.action; i++ {
			if h := s.Blocked[i]; !h.endedBy(s.Time) {
				h.ID = m.server.ID
				return h, true
			}
		}
	}
	return Hold{}, false
}

// passes reports whether m may be taken, and notes the Hold if not.
func (p *planner) passes(m move) bool {
	h, held := p.firstHold(m)
	if held {
		p.note(h)
	}
	return !held
}

func (p *planner) note(h Hold) { p.holds = append(p.holds, h) }

func (p *planner) undecided() bool { return p.step.Action == "" }

// take makes m the next step, unless an earlier one is.
func (p *planner) take(m move, reason string) {
	if !p.undecided() {
		return
	}
	p.step = Step{Action: m.action, ID: m.server.ID, Address: m.address, Reason: reason}
	if m.successor != nil {
		p.successor = m.successor.ID
	}
}

// finish withholds the step if nothing may change at all, and finds the next deadline.
func (p *planner) finish() decision {
	s := p.state
	if blind := s.Problem != "" && !p.givesWay; !p.undecided() && (blind || s.Config.Paused) {
		h := Hold{Action: p.step.Action, ID: p.step.ID, Rule: RuleDelegate, Reason: s.Problem}
		if !blind {
			h.Rule, h.Reason = RulePaused, "the autopilot is paused; this is its next step, as "+p.step.Reason
		}
		p.note(h)
		p.step, p.successor, p.givesWay = Step{}, "", false
	}
	p.holds = sortedHolds(p.holds)

	for i := range p.holds {
		p.deadline = sooner(p.deadline, p.holds[i].Until, s.Time)
	}
	// A Promoter may change its mind at these times, with nothing held until then.
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.Reserved {
			r, _ := s.reservation(srv.ID)
			p.deadline = sooner(p.deadline, r.Until, s.Time)
		}
		if !srv.BackloggedSince.IsZero() {
			p.deadline = sooner(p.deadline, srv.BackloggedSince.Add(s.Config.stallThreshold()), s.Time)
		}
		switch {
		case srv.Stale:
			p.deadline = sooner(p.deadline, srv.StaleSince.Add(s.Config.StaleGrace), s.Time)
		case srv.Healthy && !srv.Stable:
			p.deadline = sooner(p.deadline, srv.StableAt, s.Time)
		}
		if s.watchedTooBriefly(srv) {
			p.deadline = sooner(p.deadline, s.watchedEnoughAt(srv), s.Time)
		}
	}
	return p.decision
}

// sooner returns t if it is still to come and before deadline, where zero means never.
func sooner(deadline, t, now time.Time) time.Time {
	if t.After(now) && (deadline.IsZero() || t.Before(deadline)) {
		return t
	}
	return deadline
}
