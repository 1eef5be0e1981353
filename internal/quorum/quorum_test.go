package quorum_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/quorum"
)

func TestMajorityIsTheFewestThatOutnumberTheRest(t *testing.T) {
	for voters := range 10 {
		m := quorum.Majority(voters)
		assert.Greater(t, m, voters-m)
		assert.LessOrEqual(t, m-1, voters-(m-1))
	}
}

func TestTolerance(t *testing.T) {
	assert.Equal(t, 1, quorum.Tolerance(3, 3))
	assert.Equal(t, 1, quorum.Tolerance(4, 4), "a fourth voter adds nothing")
	assert.Equal(t, 0, quorum.Tolerance(5, 3))
	assert.Equal(t, -1, quorum.Tolerance(4, 2))
}

// change is among the voters a, b and c. A condition holds for the servers that a string has.
func change(loser, gainer rune) quorum.Change[rune] {
	return quorum.Change[rune]{Voters: slices.Values([]rune("abc")), Loser: loser, Gainer: gainer}
}

func among(servers string) func(rune) bool {
	return func(s rune) bool { return strings.ContainsRune(servers, s) }
}

func TestWhoMustBackAChange(t *testing.T) {
	for name, tc := range map[string]struct {
		change  quorum.Change[rune]
		backers string
		backed  bool
		missing string
	}{
		"no change":                            {change(0, 0), "ab", true, "c"},
		"the loser does not count":             {change('c', 0), "ac", false, "b"},
		"a removal needs both that stay":       {change('c', 0), "ab", true, ""},
		"a promotion raises the majority":      {change(0, 'd'), "ad", false, "bc"},
		"and the gainer counts for it":         {change(0, 'd'), "abd", true, "c"},
		"no majority stands in for the gainer": {change(0, 'd'), "abc", false, "d"},
		"a swap must survive its first half":   {change('c', 'd'), "ad", false, "b"},
		"and needs the gainer too":             {change('c', 'd'), "ab", false, "d"},
		"a whole swap":                         {change('c', 'd'), "abd", true, ""},
		"a transfer adds no vote":              {change(0, 'b'), "ab", true, "c"},
		"and needs the next leader":            {change(0, 'b'), "ac", false, "b"},
	} {
		assert.Equal(t, tc.backed, tc.change.BackedBy(among(tc.backers)), name)
		assert.Equal(t, tc.missing, string(tc.change.Missing(among(tc.backers))), name)
	}
}

func TestWhichChangesWeakenAMajority(t *testing.T) {
	assert.True(t, change('c', 0).Weakens(among("c")))
	assert.False(t, change('c', 0).Weakens(among("ab")), "the loser did not keep up")
	assert.True(t, change(0, 'd').Weakens(among("abc")))
	assert.False(t, change(0, 'd').Weakens(among("d")))
	assert.False(t, change(0, 'b').Weakens(among("ac")), "a transfer gives no vote")
}

// Every majority of the voters may be the one that has committed the entry.
func TestCommitProvesOnlyWhatEveryMajorityWould(t *testing.T) {
	for voters := 2; voters < 10; voters++ {
		stored := quorum.Majority(voters)
		assert.Equal(t, stored-1 >= quorum.Majority(voters-1), quorum.CommitProves(voters, false), "one of %d goes", voters)
		assert.Equal(t, stored >= quorum.Majority(voters+1), quorum.CommitProves(voters, false), "one joins %d", voters)
		assert.Equal(t, stored >= quorum.Majority(voters-1), quorum.CommitProves(voters, true), "one of %d goes that had no part", voters)
	}
}
