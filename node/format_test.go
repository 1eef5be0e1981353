package node

import (
	"encoding/hex"
	"io"
	"strings"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/golden"
)

// A keeper is an FSM that has the bytes of its last snapshot.
type keeper struct {
	raft.FSM
	text string
}

func (k *keeper) Restore(from io.ReadCloser) error {
	text, err := io.ReadAll(from)
	k.text = string(text)
	return err
}

func ownEntry(index uint64, data string) *raft.Log {
	return &raft.Log{Index: index, Data: []byte(data), Extensions: []byte("autopilot/node")}
}

// These bytes are what users have stored. They must open for good.
func TestFormat1(t *testing.T) {
	app := new(keeper)
	f := newFSM(app)
	restore := func(text string) error { return f.Restore(io.NopCloser(strings.NewReader(text))) }

	require.NoError(t, restore("\x00autopilot/node snapshot\n"+`{"format":1,"values":{"config":{"value":{"paused":true},"index":7}}}`+"\nown\nbytes"))
	assert.Equal(t, "own\nbytes", app.text)
	assert.Equal(t, value{[]byte(`{"paused":true}`), 7}, f.state.Load().Values[configKey])
	assert.Equal(t, false, f.Apply(ownEntry(8, `{"format":1,"op":"set","key":"config","value":{},"index":6}`)))
	assert.Equal(t, true, f.Apply(ownEntry(9, `{"format":1,"op":"set","key":"config","value":{"later":1},"index":7}`)))
	assert.Equal(t, value{[]byte(`{"later":1}`), 9}, f.state.Load().Values[configKey])

	require.ErrorContains(t, restore("\x00autopilot/node snapshot\n{\"format\":2}\n"), "the snapshot has the format 2, and this release of node reads only 1")
	assert.PanicsWithValue(t, "node: log entry 10: it has the format 2, and this release of node reads only 1", func() { f.Apply(ownEntry(10, `{"format":2}`)) })

	for _, before := range []string{"", "\x00", "a snapshot from before node, which is longer than the mark"} {
		require.NoError(t, restore(before))
		assert.Equal(t, before, app.text)
		assert.True(t, f.state.Load().isEmpty())
	}
}

func TestGoldenWire(t *testing.T) {
	secret := []byte("0123456789abcdef0123456789abcdef")
	golden.Check(t, "wire", "== keys from a secret\n"+hex.EncodeToString(derive(secret, forCertificate))+"\n"+hex.EncodeToString(derive(secret, forGossip))+
		"\n\n== GET /standing\n"+golden.FieldsOf[standing](t))
}

func TestStoredByMajority(t *testing.T) {
	s := &autopilot.State{Servers: []autopilot.ServerState{{Suffrage: autopilot.NonVoter, LastIndex: 99}}}
	assert.Zero(t, storedByMajority(nil))
	for _, step := range [][2]uint64{{50, 50}, {10, 10}, {30, 30}, {40, 30}, {45, 40}} {
		s.Servers = append(s.Servers, autopilot.ServerState{Suffrage: autopilot.Voter, LastIndex: step[0]})
		assert.Equal(t, step[1], storedByMajority(s))
	}
}
