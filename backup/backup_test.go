package backup

import (
	"bytes"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/testing/cluster"
)

// stored is a backup as users have it. It must open for good.
func stored(t *testing.T) []byte {
	file, err := os.ReadFile("testdata/format1.backup")
	require.NoError(t, err)
	return file
}

func TestFormat1(t *testing.T) {
	want := Info{Cluster: "orders é", Index: 7, Term: 2, Time: time.Date(2026, 1, 31, 22, 0, 0, 0, time.UTC), Size: 9}
	r, err := NewReader(iotest.OneByteReader(bytes.NewReader(stored(t))))
	require.NoError(t, err)
	assert.Equal(t, want, r.Info)
	data, err := io.ReadAll(r)
	require.NoError(t, err)
	assert.Equal(t, "data\x00\n\xffxy", string(data))

	var again bytes.Buffer
	require.NoError(t, write(&again, want, bytes.NewReader(data)))
	assert.Equal(t, stored(t), again.Bytes())
}

func TestEveryCutAndEveryChangedByteIsRefusedWithItsCause(t *testing.T) {
	file := stored(t)
	refusal := func(file []byte) string {
		_, err := Inspect(bytes.NewReader(file))
		require.ErrorIs(t, err, ErrInvalid, "%q", file)
		return err.Error()
	}
	assert.Contains(t, refusal(nil), "it is empty")
	version := len(magic)
	for i := range file {
		assert.Contains(t, refusal(file[:max(1, i)]), "it is cut short")
		for change := 1; change < 256; change++ {
			changed := slices.Clone(file)
			changed[i] ^= byte(change)
			if cause := refusal(changed); i != version || changed[i] < '2' || changed[i] > '9' {
				require.Contains(t, cause, "damaged", "%q", changed)
			}
		}
	}
	assert.Contains(t, refusal(append(slices.Clone(file), '\n')), "something follows its end")
	assert.Contains(t, refusal(bytes.ReplaceAll(file, []byte("\n"), []byte("\r\n"))), "a program that took it for text")
	assert.Contains(t, refusal([]byte("autopilot backup 2\nanything")), "it has the format 2, and this release reads only 1")
	assert.Contains(t, refusal([]byte(magic+strings.Repeat("1", 1<<20))), "damaged")
}

func TestSaveHasEveryAcknowledgedWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := cluster.Start(t, cluster.Options{})
		leader, file := c.Leader(), new(bytes.Buffer)
		_, err := Save(t.Context(), file, c.Node(c.Followers()[0]).Raft, "")
		require.ErrorIs(t, err, raft.ErrNotLeader)
		require.Zero(t, file.Len())

		for _, writes := range []int{0, 3, 0} { // raft takes no snapshot of an FSM that has had nothing
			for range writes {
				require.NoError(t, c.Apply([]byte("x")))
			}
			saved, err := Save(t.Context(), file, leader.Raft, "name")
			require.NoError(t, err)
			r, err := NewReader(file)
			require.NoError(t, err)
			assert.Equal(t, saved, r.Info)
			restored := new(raft.MockFSM)
			require.NoError(t, restored.Restore(io.NopCloser(r)))
			assert.Len(t, restored.Logs(), len(leader.FSM.(*raft.MockFSM).Logs()))
			file.Reset()
		}

		c.Partition(leader.ID)
		_, err = Save(t.Context(), file, leader.Raft, "")
		require.ErrorIs(t, err, raft.ErrLeadershipLost, "another leader may have acknowledged more")
	})
}
