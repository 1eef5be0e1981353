package roster_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/roster"
)

var (
	_ autopilot.Notifier         = (*roster.Roster)(nil)
	_ raft.ServerAddressProvider = (*roster.Roster)(nil)

	a, b, c = autopilot.Server{ID: "a", Address: "a:1"}, autopilot.Server{ID: "b", Address: "b:1"}, autopilot.Server{ID: "c", Address: "c:1"}
)

func statuses(t *testing.T, r *roster.Roster) (list []string) {
	servers, err := r.KnownServers(t.Context())
	require.NoError(t, err)
	for _, s := range servers {
		list = append(list, fmt.Sprint(s.ID, " ", s.Status))
	}
	return list
}

func TestOnlyIDsMatterAndStatusesLast(t *testing.T) {
	r, err := roster.New(nil, c, a)
	require.NoError(t, err)
	require.NoError(t, r.SetStatus("c", autopilot.StatusUnknown))
	changed := r.Changed()
	require.NoError(t, r.Set(c, b, a))
	<-changed
	assert.Equal(t, []string{"a alive", "b alive", "c unknown"}, statuses(t, r))

	require.ErrorContains(t, r.SetStatus("x", autopilot.StatusLeft), `"x" is not listed`)
	require.ErrorContains(t, r.SetStatus("a", 9), "invalid")
}

func TestBadListIsRefusedWhole(t *testing.T) {
	r, err := roster.New(nil, a)
	require.NoError(t, err)
	for want, bad := range map[string]autopilot.Server{
		`server "b" is listed twice`:                      {ID: "b", Address: "other:1"},
		`servers "b" and "x" both have the address "b:1"`: {ID: "x", Address: "b:1"},
		`server "x" has no Address`:                       {ID: "x"},
		`the server at "x:1" has no ID`:                   {Address: "x:1"},
	} {
		require.ErrorContains(t, r.Set(b, bad, c), want)
		assert.Equal(t, []string{"a alive"}, statuses(t, r))
	}
}

func TestOnlyEditingDropsAServer(t *testing.T) {
	r, err := roster.New(nil, a, b)
	require.NoError(t, err)
	require.ErrorContains(t, r.RemoveFailedServer(t.Context(), a), "in the roster")
	require.NoError(t, r.SetStatus("a", autopilot.StatusFailed))
	require.NoError(t, r.RemoveFailedServer(t.Context(), a))
	assert.Equal(t, []string{"a failed", "b alive"}, statuses(t, r))

	address, err := r.ServerAddr("a")
	require.NoError(t, err)
	assert.Equal(t, a.Address, address)
	_, err = r.ServerAddr("c")
	assert.Error(t, err)
}

func Example() {
	// Pass members to autopilot.New, and to raft's transport as its ServerAddressProvider.
	members, err := roster.New(nil, autopilot.Server{ID: "a", Address: "10.0.0.1:8300"})
	if err != nil {
		panic(err)
	}

	// When the application's configuration changes:
	fmt.Println(members.Set(
		autopilot.Server{ID: "a", Address: "10.0.0.1:8300"},
		autopilot.Server{ID: "b", Address: "10.0.0.1:8300"},
	))
	servers, _ := members.KnownServers(context.Background())
	fmt.Println(len(servers), "server")
	// Output:
	// roster: servers "a" and "b" both have the address "10.0.0.1:8300"
	// 1 server
}
