package autopilot

import (
	"time"

	"github.com/hashicorp/raft"
)

// An attempt is a step on its way to raft. It goes on only for as long as each pass plans that step
// again.
type attempt struct {
	action        Action
	id, successor raft.ServerID
	request       *request // nil unless it was asked for by hand

	phase   attemptPhase
	since   time.Time // when it entered the phase
	reading uint64    // the reading of the Delegate that it needs
	index   uint64    // of raft's configuration, once that is known
}

// An attemptPhase is how far an attempt has come. From any phase it may end as idle.
//
//	idle ─▶ reading ─▶ proving ─┬─▶ submitted
//	           ▲                └─▶ calling
//	           └───── a new attempt ───┘
type attemptPhase uint8

const (
	attemptIdle attemptPhase = iota
	// The Delegate is read again, so that a pause counts at once, and so is the index of raft's configuration.
	attemptReading
	// The servers that the step relies on must reply after that.
	attemptProving
	// The application does its part, such as a hook. That may take any time, so the reading and the
	// proof do not outlast it.
	attemptCalling
	// Raft has the step, and nothing else begins until it has answered.
	attemptSubmitted
)

func (p attemptPhase) String() string {
	return [...]string{"idle", "reading", "proving", "calling", "submitted"}[p]
}

// stillMatches reports whether the attempt is for this decision, and can still lead to it.
func (at *attempt) stillMatches(s *State, d decision, req *request) bool {
	if at.action != d.step.Action || at.id != d.step.ID || at.successor != d.successor || at.request != req {
		return false
	}
	return at.phase == attemptReading || at.phase == attemptProving && s.Time.Sub(at.since) < s.Config.LastContactThreshold
}

// needsProof reports whether the step would do harm if a server that counts as responsive has died
// since its last reply, which may be a whole LastContactThreshold ago. Even the vote of an
// unresponsive server may be the one that the cluster needs next.
func (at *attempt) needsProof(s *State) bool {
	m := move{action: at.action, server: s.find(at.id)}
	return at.action == ActionPromote || at.action == ActionTransfer || m.dropsVoter() ||
		at.action == ActionReaddress && s.moveUnconfirmed(m.server)
}

// proved reports whether an attempt that is proving may go on.
func (at *attempt) proved(s *State) bool {
	return !at.needsProof(s) || at.quorumConfirmed(s) && at.configReplicated(s)
}

// quorumConfirmed reports whether the server that is to gain a vote or the lead has just replied,
// and so has a majority of those that will vote after the step.
func (at *attempt) quorumConfirmed(s *State) bool {
	gains := at.action == ActionPromote || at.action == ActionTransfer
	var fresh votes
	for i := range s.Servers {
		srv := &s.Servers[i]
		replied := srv.Responsive && !srv.LastContact.Before(at.since)
		if !replied && (srv.ID == at.successor || srv.ID == at.id && gains) {
			return false
		}
		if srv.ID == at.id && (gains || at.action == ActionReaddress) || srv.ID != at.id && srv.voter() {
			fresh.voters++
			if replied {
				fresh.responsive++
			}
		}
	}
	return fresh.tolerance() >= 0
}

// configReplicated reports whether the last change has reached every responsive voter, and not just
// a majority. One that is two changes behind may know none of the others as a voter. It would vote
// for none of them, and the leader's death would stop the cluster. A voter that stays behind is not
// waited for.
func (at *attempt) configReplicated(s *State) bool {
	if s.Time.Sub(at.since) >= s.Config.checkInterval() {
		return true
	}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.voter() && srv.Responsive && srv.LastIndex < at.index {
			return false
		}
	}
	return true
}
