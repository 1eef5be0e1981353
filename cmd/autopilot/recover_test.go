package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// stranded is the Status of a server that reaches nobody. Members in capitals vote.
func stranded(id raft.ServerID, members string, term, index uint64, edits ...func(*operator.Status)) operator.Status {
	s := operator.Status{Notice: "no leader", ID: id, Standing: &autopilot.Standing{Term: 9, LastTerm: term, LastIndex: index, Identity: "ours", Reason: "alone"}}
	for name := range strings.SplitSeq(members, "") {
		m := operator.Member{ID: raft.ServerID(strings.ToLower(name)), Address: raft.ServerAddress(strings.ToLower(name) + ":1"), Suffrage: autopilot.NonVoter}
		if string(m.ID) != name {
			m.Suffrage, s.Standing.Unreachable = autopilot.Voter, append(s.Standing.Unreachable, m.ID)
		}
		s.Members = append(s.Members, m)
	}
	for _, edit := range edits {
		edit(&s)
	}
	return s
}

func recoverFrom(t *testing.T, survivors []operator.Status, args ...string) result {
	for _, s := range survivors {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			assert.Equal(t, http.MethodGet, r.Method)
			if r.URL.Path != "/v1/autopilot/state" { // as on a server without package node
				w.WriteHeader(http.StatusNotImplemented)
				return
			}
			assert.NoError(t, json.NewEncoder(w).Encode(s))
		}))
		defer server.Close()
		args = append(args, server.URL)
	}
	return invoke("", append([]string{"recover"}, args...)...)
}

func startedEmpty(s *operator.Status) { s.Standing.Empty = true }

func blank(id raft.ServerID) operator.Status { return stranded(id, "", 0, 0, startedEmpty) }

func TestRecoverKeepsTheMostRecentLog(t *testing.T) {
	for want, survivors := range map[string][]operator.Status{
		"keep b, wipe [a], lost [c d e], may lose true": {stranded("a", "ABCDE", 2, 500), stranded("b", "ABCDE", 3, 20)},
		"keep d, wipe [a], lost [b c], may lose true":   {stranded("a", "ABCd", 3, 20), stranded("d", "ABCd", 3, 21)},
		"keep c, wipe [a], lost [b d], may lose true":   {stranded("a", "aBCD", 3, 20), stranded("c", "aBCD", 3, 20)},
		"keep a, wipe [b], lost [c d], may lose false":  {stranded("a", "ABCD", 3, 20), stranded("b", "ABCD", 3, 20)},
		"keep b, wipe [a], lost [c], may lose true":     {stranded("a", "", 0, 0, startedEmpty), stranded("b", "ABC", 3, 20)},
		// Every voter is there, and half of them are empty.
		"keep a, wipe [b c], lost [], may lose true":   {stranded("a", "ABC", 3, 20), blank("b"), blank("c")},
		"keep b, wipe [a], lost [], may lose false":    {blank("a"), stranded("b", "AB", 3, 20)},
		"keep d, wipe [c a b], lost [], may lose true": {blank("a"), blank("b"), stranded("c", "ABCd", 3, 9), stranded("d", "ABcD", 3, 20)},
		// b does not know that d votes, and d has the longer log.
		"keep d, wipe [b a], lost [], may lose false": {blank("a"), stranded("b", "ABd", 3, 19), stranded("d", "ABD", 3, 20)},
		// They were a majority of the configuration that b has, which is outdated.
		"keep a, wipe [b], lost [c d e], may lose true": {stranded("a", "ABCDE", 3, 20), stranded("b", "ABC", 3, 9)},
	} {
		out := recoverFrom(t, survivors, "--json")
		require.Zero(t, out.status, out.stderr)
		var r recovery
		require.NoError(t, json.Unmarshal([]byte(out.stdout), &r))
		assert.Equal(t, want, fmt.Sprintf("keep %s, wipe %s, lost %s, may lose %t", r.Keep, r.Wipe, r.Lost, r.MayLoseWrites))
		assert.Equal(t, []peer{{r.Keep, raft.ServerAddress(r.Keep + ":1")}}, r.Peers)
	}
}

func TestRecoverHasStepsForAProgramThatReadsNoPeersFile(t *testing.T) {
	out := recoverFrom(t, []operator.Status{stranded("a", "ABCDE", 2, 500), stranded("b", "ABCDE", 3, 20)}).stdout
	for _, step := range []string{`[{"id":"b","address":"b:1"}]`, "raft.RecoverCluster", "Monitor.Recovered", "Start a and any new servers with empty data"} {
		assert.Contains(t, out, step)
	}
}

func TestRecoverRefuses(t *testing.T) {
	a := func(edit func(*operator.Status)) operator.Status { return stranded("a", "ABC", 3, 20, edit) }
	b := stranded("b", "ABC", 3, 19)
	for want, survivors := range map[string][]operator.Status{
		"a majority is there: a, b, of 3":    {stranded("a", "ABC", 3, 20), b},
		"a majority is there: a, b, c, of 3": {stranded("a", "ABC", 1, 1, startedEmpty), blank("b"), blank("c")},
		"c may be there":                     {a(func(s *operator.Status) { s.Standing.Unreachable = []raft.ServerID{"b"} })},
		"has a leader":                       {a(func(s *operator.Status) { s.Standing.Reason = "" })},
		"is no autopilot":                    {a(func(s *operator.Status) { s.Standing = nil })},
		"operator.Options.ID":                {a(func(s *operator.Status) { s.ID = "" })},
		"logs cannot be compared":            {a(func(s *operator.Status) { s.Standing.Identity = "theirs" }), b},
		"are both the server b":              {b, b},
		"no server here has a log":           {stranded("a", "", 0, 0, startedEmpty)},
		"the term of its last entry":         {stranded("a", "ABC", 0, 20)},
		"no server here has it as a member":  {stranded("d", "ABC", 3, 20)},
	} {
		out := recoverFrom(t, survivors)
		assert.Equal(t, 1, out.status, want)
		assert.Empty(t, out.stdout, want)
		assert.Contains(t, out.stderr, want)
	}

	gone := httptest.NewServer(nil)
	gone.Close()
	assert.Contains(t, recoverFrom(t, []operator.Status{b}, gone.URL).stderr, "it may have the most recent log")
}
