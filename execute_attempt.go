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
	givesWay      bool

	phase   attemptPhase
	since   time.Time // when it entered the phase
	reading uint64    // the reading of the Delegate that it needs
	askedAt time.Time // when it last asked for one
	index   uint64    // of raft's configuration, once that is known

	dismissWitness func()    // nil unless one was asked
	witnessed      time.Time // when that vouched for the step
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
	// The servers that the step relies on must reply after that, and store a proof.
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
func (at *attempt) stillMatches(d decision, req *request) bool {
	return at.action == d.step.Action && at.id == d.step.ID && at.successor == d.successor && at.request == req &&
		at.givesWay == d.givesWay && (at.phase == attemptReading || at.phase == attemptProving)
}

// stillWanted reports whether the planner's decision, or a request, still calls for the attempt.
func (at *attempt) stillWanted(s *State, d decision) bool {
	if at.request != nil {
		return at.request.open() && s.find(at.id) != nil
	}
	return at.stillMatches(d, nil)
}

// readsDelegate is false for a leader that must be able to hand over with its Delegate gone.
func (at *attempt) readsDelegate() bool {
	return at.action != ActionTransfer || at.request == nil && !at.givesWay
}

func (at *attempt) trial(s *State) trial {
	t := trial{move: move{action: at.action, server: s.find(at.id)}, since: at.since, configIndex: at.index}
	if at.successor != "" {
		t.successor = s.find(at.successor)
	}
	return t
}
