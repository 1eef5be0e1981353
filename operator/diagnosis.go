package operator

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
)

// A Diagnosis is what follows from a server's own Members and Standing, when it has no current State.
type Diagnosis struct {
	// Removed means that it knows no leader, and its own raft configuration leaves it out. The Notice
	// says how certain its removal is.
	Removed bool `json:"removed,omitempty"`
	// Needed is how many of the Voters it takes to elect a leader. Both are zero if it knows of a leader, or is Removed.
	Needed int `json:"needed,omitempty"`
	Voters int `json:"voters,omitempty"`
	// CallsNobody means that it knows no leader and has no vote, so it cannot tell whom it would reach.
	CallsNobody bool `json:"calls_nobody,omitempty"`
	// Faults says in a few words, such as "unreachable", what it finds wrong with other members.
	Faults map[raft.ServerID]string `json:"faults,omitempty"`
}

func diagnose(s Status) *Diagnosis {
	own, leaderless := s.Standing, s.Standing.Reason != ""
	d := &Diagnosis{Removed: leaderless && leftOut(s.ID, s.Members), Faults: map[raft.ServerID]string{}}
	for _, m := range s.Members {
		if leaderless && !d.Removed && m.Suffrage == autopilot.Voter {
			d.Voters++
			d.Needed = quorum.Majority(d.Voters)
		}
		switch {
		case m.ID == s.ID:
			d.CallsNobody = leaderless && m.Suffrage != autopilot.Voter
		case slices.Contains(own.Unmet, m.ID):
			d.Faults[m.ID] = "not met since this server moved"
		case slices.Contains(own.Unreachable, m.ID):
			d.Faults[m.ID] = "unreachable"
		case slices.Contains(own.EmptyVoters, m.ID):
			d.Faults[m.ID] = "started empty"
		}
	}
	return d
}

// Thresholds returns the value in force of each setting that a reason may name, such as "5s" for
// "StallThreshold". It leaves out one that is not in use.
func Thresholds(c autopilot.Config) map[string]string {
	values := map[string]string{
		"LastContactThreshold":    c.LastContactThreshold.String(),
		"ServerStabilizationTime": c.ServerStabilizationTime.String(),
		"DeadServerThreshold":     c.DeadServerThreshold.String(),
		"StallThreshold":          cmp.Or(c.StallThreshold, autopilot.DefaultStallThreshold).String(),
		"StaleGrace":              c.StaleGrace.String(),
		"MaxTrailingLogs":         fmt.Sprint(c.MaxTrailingLogs),
	}
	if c.DeadReplicaThreshold != 0 {
		values["DeadReplicaThreshold"] = c.DeadReplicaThreshold.String()
	}
	return values
}

// fillIn works out what a server of the last release does not send.
func (s *Status) fillIn() {
	if s.Thresholds == nil && s.State != nil {
		s.Thresholds = Thresholds(s.State.Config)
	}
	if s.Diagnosis == nil && s.Standing != nil {
		s.Diagnosis = diagnose(*s)
	}
}

// leftOut reports whether a server knows its ID, and has a raft configuration without it.
func leftOut(id raft.ServerID, members []Member) bool {
	return id != "" && len(members) > 0 && !slices.ContainsFunc(members, func(m Member) bool { return m.ID == id })
}

// removalNotice tells what a server without a leader knows of its own removal, or nothing.
//
// Raft tries once to send a server the entry that removes it. That need not be committed, and a joiner
// replays configurations without itself too, so only the leader's own step makes it certain.
func (h *Handler) removalNotice() string {
	if !leftOut(h.options.ID, h.members()) {
		return ""
	}
	h.mirror.mu.Lock()
	last := h.mirror.status.State
	h.mirror.mu.Unlock()
	if last != nil {
		for _, step := range slices.Backward(last.Steps) {
			if step.ID == h.options.ID && step.Action == autopilot.ActionRemove {
				return fmt.Sprintf("this server has been removed from the cluster by %q, as %s", last.Leader, step.Reason)
			} else if step.ID == h.options.ID {
				break
			}
		}
	}
	return "this server is not in the last raft configuration that it was sent: it has been removed, unless it was cut off while it was joining"
}

// explainRemoval adds to the error of a server that knows no leader that it is no member, if it is none.
func (h *Handler) explainRemoval(err error) error {
	if errors.Is(err, autopilot.NotLeaderError{}) {
		if removalNotice := h.removalNotice(); removalNotice != "" {
			return fmt.Errorf("%w: %s", err, removalNotice)
		}
	}
	return err
}
