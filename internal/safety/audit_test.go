package safety_test

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/safety"
	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/testing/cluster"
)

// knowledge is all that one process could know, as recorded outside its autopilot.
type knowledge struct {
	mu       sync.Mutex
	lists    []toldList
	replies  map[raft.ServerID][]reply // in this term, under the server's own ID
	states   []autopilot.State         // that it planned on at the latest instant
	heirs    []raft.ServerID           // that were fit for a vote at the last change
	changes  []cluster.Change          // in this term
	requests []*request                // that have had no answer

	gaveWay time.Time // when it last went silent, or handed over unasked with a fault of its FSM
}

type toldList struct {
	at      time.Time
	servers []autopilot.Server // empty if the Delegate failed
}

type reply struct {
	at      time.Time
	address raft.ServerAddress
	autopilot.Stats
}

func (s *simulation) learn(id raft.ServerID) *knowledge {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.knowledge[id] = new(knowledge)
	return s.knowledge[id]
}

func (s *simulation) knows(id raft.ServerID) *knowledge {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.knowledge[id]
}

func (k *knowledge) told(list []autopilot.Server) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.lists = append(k.lists, toldList{time.Now(), list})
}

// A tappedMonitor embeds the concrete type, through which the autopilot hears of its disk.
type tappedMonitor struct {
	*monitor.Monitor
	simulation *simulation
	node       *cluster.Node
	knowledge  *knowledge
}

func (m tappedMonitor) Silence(ctx context.Context) {
	m.simulation.judgeResignation(m.node)
	m.knowledge.noteGaveWay()
	m.Monitor.Silence(ctx)
}

func (k *knowledge) noteGaveWay() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.gaveWay = time.Now()
}

func (m tappedMonitor) Watch(ctx context.Context, r autopilot.Reporter) {
	k := m.knowledge
	k.mu.Lock()
	k.replies, k.changes = map[raft.ServerID][]reply{}, nil
	k.mu.Unlock()
	m.Monitor.Watch(ctx, tappedReporter{r, k})
}

type tappedReporter struct {
	autopilot.Reporter
	knowledge *knowledge
}

func (r tappedReporter) Report(id raft.ServerID, address raft.ServerAddress, stats autopilot.Stats) {
	if k := r.knowledge; stats.ID == id || stats.ID == "" {
		k.mu.Lock()
		k.replies[id] = append(k.replies[id], reply{time.Now(), address, stats})
		k.mu.Unlock()
	}
	r.Reporter.Report(id, address, stats)
}

type tappedPromoter struct {
	autopilot.DefaultPromoter
	simulation *simulation
}

func (p tappedPromoter) Propose(s autopilot.State) autopilot.Proposal {
	k := p.simulation.knows(s.Leader)
	s.Servers = slices.Clone(s.Servers)
	k.mu.Lock()
	if len(k.states) > 0 && !k.states[0].Time.Equal(s.Time) {
		k.states = nil
	}
	k.states = append(k.states, s)
	k.mu.Unlock()
	return p.DefaultPromoter.Propose(s)
}

// audit checks a step against what its leader was told. It must be allowed in a State that the leader
// planned on at this instant, and that State must be true to the replies and the list.
func (s *simulation) audit(st *step) {
	k := s.knows(st.By)
	k.mu.Lock()
	st.endsSwap, st.byHand = k.secondHalf(st.before, st.Change), k.requestFor(st.Change)
	allowed, objection := st.endsSwap || st.byHand != nil || !s.Audited, "it planned on no State"
	k.heirs = nil
	if !s.Audited { // so any non-voter may have been fit for a vote
		for _, m := range st.before {
			k.heirs = append(k.heirs, m.ID)
		}
	}
	for _, state := range k.states {
		objection = cmp.Or(s.neverVoted(state), k.objection(state, st.before, st.Change))
		allowed = allowed || objection == ""
	}
	k.changes = append(k.changes, st.Change)
	k.mu.Unlock()
	if !allowed {
		s.fail("%s: %s was not allowed: %s", st.By, st, objection)
	}
}

// neverVoted names a server that is said to be demoted, and had no vote at the start or since.
func (s *simulation) neverVoted(state autopilot.State) string {
	for _, srv := range state.Servers {
		promoted := func(c cluster.Change) bool { return c.Action == autopilot.ActionPromote && c.ID == srv.ID }
		if srv.Demoted && strings.Index(faultplan.Names, string(srv.ID)) >= s.Voters && !slices.ContainsFunc(s.c.Changes(), promoted) {
			return fmt.Sprintf("%s has never voted", srv.ID)
		}
	}
	return ""
}

// A request is a step that was asked for by hand. The Oracle knows only the planner's own.
type request struct {
	action autopilot.Action
	id     raft.ServerID // empty for HandOver
}

func (k *knowledge) asked(r request) (answered func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.requests = append(k.requests, &r)
	return func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.requests = slices.DeleteFunc(k.requests, func(open *request) bool { return open == &r })
	}
}

func (k *knowledge) requestFor(ch cluster.Change) *request {
	for _, r := range k.requests {
		if r.action == ch.Action && (r.id == "" || r.id == ch.ID) {
			return r
		}
	}
	return nil
}

// secondHalf reports whether ch ends a swap, which was planned whole before its first half.
func (k *knowledge) secondHalf(members []raft.Server, ch cluster.Change) bool {
	if ch.Action != autopilot.ActionPromote || len(k.changes) == 0 || len(voterIDs(members))%2 == 1 {
		return false
	}
	replies := k.replies[ch.ID]
	return k.changes[len(k.changes)-1].Action == autopilot.ActionDemote && len(replies) > 0 &&
		slices.ContainsFunc(replies, func(r reply) bool { return ch.Time.Sub(r.at) < threshold && r.LastIndex > 0 }) &&
		slices.Contains(k.heirs, ch.ID)
}

func (k *knowledge) objection(s autopilot.State, members []raft.Server, ch cluster.Change) string {
	if untrue := k.untrue(s, members, ch); untrue != "" {
		return untrue
	}
	o := safety.NewOracle(s)
	o.ClaimantMustReply, o.BuiltIn = true, true
	voters, sized := len(voterIDs(members)), s.Config.TargetVoters > 0 || s.Config.ZoneTag != ""
	for _, srv := range s.Servers {
		standby := sized && voters%2 == 1 && ch.Action == autopilot.ActionDemote && srv.HealthySince.Sub(s.Elected) <= threshold
		if standby {
			o.Excused = append(o.Excused, srv.ID)
		}
	}
	// Raft is not told the reason, and the Oracle asks less of a successor if the leader must go.
	step := autopilot.Step{Action: ch.Action, ID: ch.ID, Address: ch.Address}
	if leader, _ := s.Server(s.Leader); leader.Draining || leader.Stale || leader.Failed || !slices.Contains(autopilot.DefaultPromoter{}.Propose(s).Voters, s.Leader) {
		step.Reason = "the leader is to go"
	}
	breach := o.Breach(step)
	if breach == "" {
		k.heirs = append(k.heirs, o.Promotable()...)
	}
	return breach
}

// untrue returns a fact of s that the record does not bear out. What came at the very instant of
// the pass may or may not be in it.
func (k *knowledge) untrue(s autopilot.State, members []raft.Server, ch cluster.Change) string {
	if !s.Time.Equal(ch.Time) || !slices.Equal(s.With(autopilot.Voter), voterIDs(members)) ||
		len(s.With(autopilot.Voter))+len(s.With(autopilot.NonVoter)) != len(members) {
		return "it planned on another configuration, or at another time"
	}
	// A leader that gives way does without the Delegate.
	leader, _ := s.Server(s.Leader)
	givesWay := ch.Action == autopilot.ActionTransfer && (leader.Backlogged || leader.SlowDisk)
	if !givesWay && !slices.ContainsFunc(k.listsAt(s.Time), func(list []autopilot.Server) bool { return agrees(s, list) }) {
		return "it planned on a list that it was not told"
	}
	for _, srv := range s.Servers {
		if srv.ID == s.Leader || srv.Suffrage == autopilot.NonMember {
			continue
		}
		replies := slices.DeleteFunc(slices.Clone(k.replies[srv.ID]), func(r reply) bool { return r.address != srv.RaftAddress })
		recent := func(r reply) bool { return s.Time.Sub(r.at) < threshold }
		confirmed := func(r reply) bool { return recent(r) && r.Term == s.Term && r.LastIndex > 0 }
		switch {
		case srv.Answering && !slices.ContainsFunc(replies, recent):
			return fmt.Sprintf("%s has not replied", srv.ID)
		case srv.Answering && !srv.Lagging && !slices.ContainsFunc(replies, confirmed):
			return fmt.Sprintf("%s has not confirmed the log", srv.ID)
		case !srv.Answering && srv.ID == ch.ID && slices.ContainsFunc(replies, func(r reply) bool { return r.at.After(srv.SilentSince) && r.at.Before(s.Time) }):
			return fmt.Sprintf("%s has replied since it is said to be silent", srv.ID)
		case !srv.Answering && srv.ID == ch.ID && ch.Action != autopilot.ActionReaddress && s.Time.Sub(s.Elected) < threshold:
			return fmt.Sprintf("%s has not been watched for a whole threshold", srv.ID)
		case !srv.HealthySince.IsZero() && hasGap(replies, srv.HealthySince):
			return fmt.Sprintf("%s has been silent since it is said to be healthy", srv.ID)
		}
	}
	return ""
}

// listsAt returns the lists that may have been the latest at an instant.
func (k *knowledge) listsAt(now time.Time) (lists [][]autopilot.Server) {
	for _, l := range slices.Backward(k.lists) {
		lists = append(lists, l.servers)
		if l.at.Before(now) {
			break
		}
	}
	return lists
}

func agrees(s autopilot.State, list []autopilot.Server) bool {
	return len(list) > 0 && !slices.ContainsFunc(s.Servers, func(srv autopilot.ServerState) bool {
		i := slices.IndexFunc(list, func(l autopilot.Server) bool { return l.ID == srv.ID })
		if i < 0 { // a failed server that the Delegate was told to drop keeps its record
			return !srv.Stale && srv.Status != autopilot.StatusLeft && (srv.Answering || srv.Status == autopilot.StatusAlive)
		}
		return srv.Stale || srv.Status != list[i].Status || srv.Address != list[i].Address
	})
}

func hasGap(replies []reply, since time.Time) bool {
	for _, r := range replies {
		if r.at.Sub(since) > threshold {
			return true
		} else if r.at.After(since) {
			since = r.at
		}
	}
	return false
}
