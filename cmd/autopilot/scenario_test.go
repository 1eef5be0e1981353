package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/golden"
)

// A scenario is a cluster file and what its plan must show.
type scenario struct {
	Name, Story string
	Cluster     json.RawMessage
	Expect      struct {
		Steps            []string
		InOrder          []string `json:"in_order"`
		At               map[string]float64
		Held             map[raft.ServerID]string
		Leader           raft.ServerID
		NotLeader        raft.ServerID `json:"not_leader"`
		Voters           []raft.ServerID
		OneOfVoters      [][]raft.ServerID `json:"one_of_voters"`
		NonVoters        []raft.ServerID   `json:"non_voters"`
		MaxSteps         *int              `json:"max_steps"`
		FailureTolerance *int              `json:"failure_tolerance"`
	}
}

// TestScenarios checks each testdata/NAME.json against its expectations, and against the timelines
// in NAME.golden, where a reviewer can read the behaviour.
func TestScenarios(t *testing.T) {
	files, err := filepath.Glob("testdata/*.json")
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range files {
		data, err := os.ReadFile(file)
		require.NoError(t, err)
		decoder := json.NewDecoder(strings.NewReader(string(data)))
		decoder.DisallowUnknownFields()
		var scenarios []scenario
		require.NoError(t, decoder.Decode(&scenarios))

		var timelines strings.Builder
		for _, s := range scenarios {
			t.Run(s.Name, s.check)
			fmt.Fprintf(&timelines, "== %s: %s\n\n%s\n", s.Name, s.Story, invoke(string(s.Cluster), "plan", "-").stdout)
		}
		golden.Check(t, strings.TrimSuffix(filepath.Base(file), ".json"), timelines.String())
	}
}

func (s scenario) check(t *testing.T) {
	r := invoke(string(s.Cluster), "plan", "--json", "-")
	require.Zero(t, r.status, r.stderr)
	var plan planJSON
	require.NoError(t, json.Unmarshal([]byte(r.stdout), &plan))

	steps, at := []string{}, map[string]float64{}
	for _, step := range plan.Steps {
		name := fmt.Sprintf("%s %s", step.Action, step.ID)
		steps, at[name] = append(steps, name), step.At
		assert.NotEmpty(t, step.Reason, name)
	}
	var held []string
	for _, h := range plan.Held {
		held = append(held, fmt.Sprintf("%s %s", h.ID, h.Rule))
		assert.NotEmpty(t, h.Reason, h.ID)
	}

	want := s.Expect
	if want.Steps != nil {
		assert.Equal(t, want.Steps, steps)
	}
	if want.InOrder != nil {
		assert.Equal(t, want.InOrder, slices.DeleteFunc(slices.Clone(steps), func(s string) bool { return !slices.Contains(want.InOrder, s) }))
	}
	for name, when := range want.At {
		assert.Contains(t, at, name)
		assert.InDelta(t, when, at[name], 0.001, name)
	}
	for id, rule := range want.Held {
		assert.Contains(t, held, fmt.Sprintf("%s %s", id, rule))
	}
	if want.Leader != "" {
		assert.Equal(t, want.Leader, plan.Leader)
	}
	assert.NotEqual(t, want.NotLeader, plan.Leader)
	if want.Voters != nil {
		assert.Equal(t, want.Voters, plan.Voters)
	}
	if want.OneOfVoters != nil {
		assert.Contains(t, want.OneOfVoters, plan.Voters)
	}
	if want.NonVoters != nil {
		assert.Equal(t, want.NonVoters, plan.NonVoters)
	}
	if want.MaxSteps != nil {
		assert.LessOrEqual(t, len(steps), *want.MaxSteps, steps)
	}
	if want.FailureTolerance != nil {
		assert.Equal(t, *want.FailureTolerance, plan.FailureTolerance)
	}
}
