package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/autopilot/autopilot/operator"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestDemoTellsItsStory(t *testing.T) {
	var out strings.Builder
	api := demo(t, &out)
	assert.Regexp(t, `(?s)add b .*promote b .*unhealthy c .*promote d .*remove b +it is stale.*`+
		`hold remove e +\[min-quorum\] 2 voters would remain`, out.String())
	assert.Contains(t, out.String(), "remove c")

	status, err := api.Status(t.Context())
	require.NoError(t, err)
	assert.NotEmpty(t, status.State.Holds)
	history, err := api.History(t.Context(), operator.HistoryFilter{ID: "c"})
	require.NoError(t, err)
	assert.Regexp(t, "add c .*promote c .*c is unhealthy .*remove c ", fmt.Sprint(history.Events))

	invite(&out, api)
	assert.Regexp(t, `http://127.0.0.1:\d+/ui`, out.String())
}
