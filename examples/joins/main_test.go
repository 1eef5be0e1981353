package main

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheExample(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(5 * time.Second) // for raft's last calls to time out
		var out strings.Builder
		require.NoError(t, run(&out))
		assert.Equal(t, `adopted: voters [a b c], read replicas [d]
e and f have joined: voters [a b c e], read replicas [d f]
d has died: voters [a b c e], read replicas [f]
`, out.String())
	})
}

func TestTheValueOutlastsASnapshot(t *testing.T) {
	before, after, snapshots := &fsm{stored: entry{[]byte("x"), 7}}, new(fsm), raft.NewInmemSnapshotStore()
	snapshot, err := before.Snapshot()
	require.NoError(t, err)
	sink, err := snapshots.Create(1, 7, 1, raft.Configuration{}, 1, nil)
	require.NoError(t, err)
	require.NoError(t, snapshot.Persist(sink))
	_, contents, err := snapshots.Open(sink.ID())
	require.NoError(t, err)
	require.NoError(t, after.Restore(contents))
	assert.Equal(t, before.stored, after.stored)
}
