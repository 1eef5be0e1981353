package monitor

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/quorum"
)

// Standing implements autopilot.StandingMonitor. Autopilot.Standing has more.
func (m *Monitor) Standing() autopilot.Standing {
	record := m.meta.Record()
	s := autopilot.Standing{Identity: record.Name, Empty: record.Empty, Unprotected: explain(m.ownFaults())}
	local := m.local.Load()
	if d := m.disk.Load(); d != nil {
		if local != nil {
			leader, _ := (*local).Leader()
			d.probe(leader == "", (*local).RaftState() == raft.Candidate)
		}
		s.StoreProblem = d.problem()
	}
	for _, stranger := range m.meta.Strangers() {
		s.Strangers = append(s.Strangers, autopilot.Stranger{Address: stranger.Address, Identity: stranger.Identity})
	}
	if d := m.discovery.Load(); d != nil {
		s.Unmet = d.unmet()
	}
	if local == nil || (*local).RaftState() == raft.Leader {
		return s
	}
	voters := sortedVoters(m.members())
	for _, id := range voters {
		switch m.meta.AnswerOf(id) {
		case metadata.Unreachable:
			s.Unreachable = append(s.Unreachable, id)
		case metadata.AnsweredEmpty:
			s.EmptyVoters = append(s.EmptyVoters, id)
		}
	}
	s.Reason = m.whyNoLeader(&s, len(voters))
	return s
}

// StandingChanged implements autopilot.StandingMonitor.
func (m *Monitor) StandingChanged() <-chan struct{} { return m.meta.Changed() }

func (m *Monitor) whyNoLeader(s *autopilot.Standing, voters int) string {
	var causes, empty []string
	if s.StoreProblem != "" {
		causes = append(causes, s.StoreProblem+", so it cannot lead or take a write")
	}
	if m.meta.AwaitingIdentity() {
		causes = append(causes, "it takes no call from raft until it has learnt which cluster it is to join")
	}
	if voters == 0 && m.local.Load() != nil && m.meta.HasNoState() { // it is more likely to be new than wiped
		return strings.Join(append(causes, "this server started with an empty disk, and waits to be added to a cluster or to form one"), "; ")
	}
	if len(s.Unreachable) > 0 {
		causes = append(causes, "it cannot reach "+quorum.List(s.Unreachable))
	}
	if len(s.Unmet) > 0 {
		causes = append(causes, fmt.Sprintf("it has a new address, and does not call %s until gossip has found them, as its data may be a copy", quorum.List(s.Unmet)))
	}
	if s.Empty {
		empty = append(empty, "this server")
	}
	if len(s.EmptyVoters) > 0 {
		empty = append(empty, quorum.List(s.EmptyVoters))
	}
	if len(empty) == 0 {
		return strings.Join(causes, "; ")
	}

	causes = append(causes, strings.Join(empty, " and ")+" started with an empty disk, and may have forgotten acknowledged writes")
	switch d := m.disk.Load(); {
	case m.meta.Record().Partial: // its configuration may be an old one
		causes = append(causes, "it waits for a leader to bring it up to date")
	case d == nil || d.voters.lastIndex() <= 1:
		causes = append(causes, "such a vote counts only to form a new cluster, for which every voter must be up")
	case len(s.Unreachable) > 0:
		causes = append(causes, "such a vote does not count, so bring the other voters back")
	case voters-len(s.EmptyVoters) < quorum.Majority(voters):
		causes = append(causes, "the other voters are no majority, so the cluster waits for a recovery by hand; run autopilot recover")
	default: // the others may differ on who votes
		causes = append(causes, "such a vote does not count; if the other voters elect nobody, run autopilot recover")
	}
	return strings.Join(causes, "; ")
}

// A fault is a mistake in a server's set-up that turns a protection off. A note has its name, and the
// leader supplies the words.
type fault string

const (
	faultUnwatched          fault = "unwatched"
	faultBypassed           fault = "bypassed"
	faultUnattached         fault = "unattached"
	faultIncompleteRequests fault = "thin-requests"
	faultIncompleteReplies  fault = "thin-replies"
)

func (f fault) explain() string {
	switch f {
	case faultUnwatched:
		return "nothing guards against a disk that is wiped or hangs: call mon.WatchDisk(logs, stable) before raft.NewRaft, " +
			"or mon.InMemory() if the stores are in memory"
	case faultBypassed:
		return "raft writes its log past the monitor: give raft.NewRaft the LogStore that mon.WatchDisk returns"
	case faultUnattached:
		return "no autopilot is attached to the monitor, so the server cannot give way or tell of its FSM: " +
			"give autopilot.New the *monitor.Monitor, or a type that embeds it"
	case faultIncompleteRequests:
		return "requests arrive without their Leader, their Candidate or the ID and Addr of their RPCHeader, so other clusters are not kept out: " +
			"use a transport that carries them, and raft v1.3.7 or later"
	case faultIncompleteReplies:
		return "replies come without the ID and Addr of their RPCHeader, so a wiped disk or a restart is not seen: " +
			"use a transport that carries them, and raft v1.3.7 or later"
	default:
		return "a protection is off that this release does not know: run autopilot status on that server"
	}
}

func explain(faults []fault) string {
	var causes []string
	for _, f := range faults {
		if cause := f.explain(); !slices.Contains(causes, cause) {
			causes = append(causes, cause)
		}
	}
	return strings.Join(causes, ", and ")
}

// ownFaults returns those that a server knows of by itself.
func (m *Monitor) ownFaults() (faults []fault) {
	switch d := m.disk.Load(); {
	case d == nil && !m.inMemory.Load():
		faults = append(faults, faultUnwatched)
	case d != nil && d.bypassed.Load():
		faults = append(faults, faultBypassed)
	}
	if m.noCandidate.Load() {
		faults = append(faults, faultIncompleteRequests)
	}
	return faults
}

// attachGrace is how long a follower may do without an autopilot. A program may wait for its first leader
// before it makes one.
const attachGrace = 5 * time.Second

// faultsSeenIn returns a follower's faults, as a heartbeat shows them.
func (m *Monitor) faultsSeenIn(c call) []fault {
	faults := m.ownFaults()
	if m.local.Load() == nil {
		now := time.Now()
		m.firstNote.CompareAndSwap(nil, &now)
		if now.Sub(*m.firstNote.Load()) >= attachGrace {
			faults = append(faults, faultUnattached)
		}
	}
	if len(c.field) == 0 || len(c.header.ID) == 0 || len(c.header.Addr) == 0 {
		faults = append(faults, faultIncompleteRequests)
	}
	return faults
}
