package autopilot

import (
	"fmt"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/history"
	"github.com/autopilot/autopilot/internal/raftops"
)

// observeStanding is no part of a pass: it works on any server.
func observeStanding(r Raft, book *history.Book) Standing {
	record := book.Record()
	s := Standing{Term: r.CurrentTerm(), Identity: record.Name, Empty: record.Empty, Strangers: strangersIn(book)}
	s.LastIndex, s.LastTerm = raftops.LastEntry(r)
	if _, leader := r.LeaderWithID(); leader != "" {
		return s
	}
	members := sortedByID(raftops.Members(r))
	for _, m := range members {
		switch answer := book.AnswerOf(m.ID); {
		case m.Suffrage != raft.Voter:
		case answer == history.Unreachable:
			s.Unreachable = append(s.Unreachable, m.ID)
		case answer == history.AnsweredEmpty:
			s.EmptyVoters = append(s.EmptyVoters, m.ID)
		}
	}
	s.Reason = whyNoLeader(&s, len(members) > 0, book.Awaiting())
	return s
}

func strangersIn(book *history.Book) (strangers []Stranger) {
	for _, s := range book.Strangers() {
		strangers = append(strangers, Stranger{Address: s.Address, Identity: s.Identity})
	}
	return strangers
}

func whyNoLeader(s *Standing, hasMembers, awaiting bool) string {
	var causes []string
	if awaiting {
		causes = append(causes, "it takes no call from raft until it has learnt which cluster it is to join")
	}
	if len(s.Unreachable) > 0 {
		causes = append(causes, "it cannot reach "+idList(s.Unreachable))
	}
	var empty []string
	if s.Empty {
		empty = append(empty, "this server")
	}
	if len(s.EmptyVoters) > 0 {
		empty = append(empty, idList(s.EmptyVoters))
	}
	switch {
	case len(empty) > 0:
		causes = append(causes, fmt.Sprintf("%s started with an empty disk, and may have forgotten acknowledged writes; "+
			"such a vote counts only if every voter is up and grants", strings.Join(empty, " and ")))
	case len(causes) == 0 && hasMembers:
		// Raft tries once to send a server its removal, and later refuses it a vote as it would any other.
		return "no leader has reached it, and it has won no election; if the others have a leader, it is cut off or was removed while it was away"
	case len(causes) == 0:
		return "it is no member of a cluster yet"
	}
	return strings.Join(causes, "; ")
}
