package main

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// writeStanding shows what a server knows by itself.
func writeStanding(w *bytes.Buffer, status operator.Status) {
	own, d := *status.Standing, status.Diagnosis
	facts := [][]string{{"term", fmt.Sprint(own.Term)}, {"last entry", lastEntry(own)}}
	if own.Identity != "" {
		facts = append(facts, []string{"cluster", own.Identity})
	}
	if own.Unprotected != "" {
		facts = append(facts, []string{"unprotected", own.Unprotected})
	}
	if own.Reason != "" && !d.Removed { // the notice tells of a removal
		facts = append(facts, []string{"no leader", own.Reason})
	}
	if d.Needed > 0 {
		facts = append(facts, []string{"needed", fmt.Sprintf("%d of the %d with a vote, to elect a leader", d.Needed, d.Voters)})
	}
	if d.CallsNobody {
		facts = append(facts, []string{"reach", "not known: it has no vote, so it calls nobody"})
	}
	writeSection(w, "This server", facts)

	var rows [][]string
	for _, m := range status.Members {
		row := []string{string(m.ID), string(m.Address), string(m.Suffrage)}
		if m.ID == status.ID {
			row[2] += ", this server"
		} else if fault := d.Faults[m.ID]; fault != "" {
			row[2] += ", ✕ " + fault
		}
		rows = append(rows, row)
	}
	writeSection(w, "This server's raft configuration", rows)
	writeStrangers(w, own.Strangers)
}

func countVoters(members []operator.Member) (n int) {
	for _, m := range members {
		if m.Suffrage == autopilot.Voter {
			n++
		}
	}
	return n
}

func lastEntry(s autopilot.Standing) string {
	return fmt.Sprintf("%d, of term %d", s.LastIndex, s.LastTerm)
}

func suffrageIn(members []operator.Member, id raft.ServerID) autopilot.Suffrage {
	if i := slices.IndexFunc(members, func(m operator.Member) bool { return m.ID == id }); i >= 0 {
		return members[i].Suffrage
	}
	return autopilot.NonMember
}

func writeStrangers(w *bytes.Buffer, strangers []autopilot.Stranger) {
	var rows [][]string
	for _, s := range strangers {
		rows = append(rows, []string{s.Address, "of the cluster " + s.Identity})
	}
	writeSection(w, "Strangers: servers of another cluster, which are ignored", rows)
}
