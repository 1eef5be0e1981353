package node_test

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/backup"
	"github.com/autopilot/autopilot/node"
	"github.com/autopilot/autopilot/operator"
)

func (s *server) save() []byte {
	s.t.Helper()
	var file bytes.Buffer
	eventually(s.t, "a backup", func() bool { file.Reset(); _, err := s.client().SaveBackup(s.t.Context(), &file); return err == nil })
	return file.Bytes()
}

func (s *server) hasOnly(lines ...string) {
	s.t.Helper()
	eventually(s.t, fmt.Sprint(s.ID(), " has only ", lines), func() bool { return slices.Equal(slices.Compact(s.journal.all()), lines) })
}

func (s *server) event(kind operator.EventKind) (found operator.Event) {
	s.t.Helper()
	eventually(s.t, "an event of the kind "+string(kind), func() bool {
		history, _ := s.client().History(s.t.Context(), operator.HistoryFilter{})
		i := slices.IndexFunc(history.Events, func(e operator.Event) bool { return e.Kind == kind })
		if i >= 0 {
			found = history.Events[i]
		}
		return i >= 0
	})
	return found
}

// A slow journal takes longer to load a snapshot than the autopilot would wait for it.
type slow struct{ *journal }

func (s slow) Restore(from io.ReadCloser) error {
	time.Sleep(1500 * time.Millisecond)
	return s.journal.Restore(from)
}

func TestRestoreIntoAnotherClusterKeepsItsMembersItsConfigAndItsVotes(t *testing.T) {
	t.Parallel()
	source := form(t, optionsFor(t, 1, func(o *node.Options) { o.ID, o.Config.Retired = "old", []raft.ServerID{"a", "b"} }))[0]
	source.write("saved")
	for range 200 { // its index is then beyond the other cluster's
		require.NoError(t, source.Raft().Barrier(0).Error())
	}
	file := source.save()
	info, err := backup.Inspect(bytes.NewReader(file))
	require.NoError(t, err)
	assert.Equal(t, source.Autopilot().Standing().Identity, info.Cluster)

	for name, without := range map[string]bool{"with gossip": false, "without": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var servers []*server
			for i, o := range optionsFor(t, 4) {
				j := new(journal)
				o.FSM, o.WithoutGossip, o.Join, o.Expect = slow{j}, without, o.Join[:3], 3*min(1, 3-i)
				o.Config.TargetVoters, o.Config.StallThreshold, o.Config.StaleGrace = 3, 500*time.Millisecond, 0
				servers = append(servers, start(t, o))
				servers[i].journal = j
			}
			standby := func(s autopilot.State) bool { d, _ := s.Server("d"); return s.Healthy && d.Stable && s.Problem == "" }
			before := servers[0].sees("three voters and a standby", standby)
			servers = byRole(servers)
			servers[0].write("replaced")

			require.NoError(t, servers[1].client().RestoreBackup(t.Context(), bytes.NewReader(file)))
			for _, s := range servers {
				assert.Equal(t, []string{"saved"}, s.journal.all()[:1], "the command ends when all have it")
			}
			servers[2].write("later")
			for _, s := range servers {
				s.hasOnly("saved", "later")
				assert.Greater(t, s.Raft().LastIndex(), info.Index, "an index in the data is never one that is still to come")
				eventually(t, "the staged file is gone", func() bool { left, _ := os.ReadDir(filepath.Join(s.options.Dir, "restore")); return len(left) == 0 })
			}
			after := servers[0].sees("the same again", standby)
			assert.True(t, before.Config.Equal(after.Config))
			assert.Equal(t, before.Identity, after.Identity)
			assert.Equal(t, before.With(autopilot.Voter), after.With(autopilot.Voter))
			assert.Equal(t, before.Steps, after.Steps)
			assert.Equal(t, info.Index+1, servers[3].event(operator.EventRestore).Index)
			servers[1].pause()
			servers[1].restart().sees("the pause", func(s autopilot.State) bool { return s.Config.Paused })
		})
	}
}

func TestARestoreThatIsRefusedChangesNothing(t *testing.T) {
	t.Parallel()
	other := form(t, optionsFor(t, 1, func(o *node.Options) { o.FSM = new(filler) }))[0]
	servers := byRole(trio(t))
	s := servers[1]
	s.write("first")
	file := s.save()
	s.write("second")
	damaged := slices.Clone(file)
	damaged[len(damaged)-70]++
	for cause, file := range map[string][]byte{
		"it is cut short": file[:len(file)-70], "its checksum does not match": damaged, "it has the format 2": []byte("autopilot backup 2\n"),
		"the application cannot read its data": other.save(),
	} {
		err := s.client().RestoreBackup(t.Context(), bytes.NewReader(file))
		assert.ErrorContains(t, err, cause)
		assert.ErrorContains(t, err, "nothing has been changed")
	}
	for _, route := range []string{"POST /v1/autopilot/restore", "POST /v1/autopilot/backup"} {
		assert.Regexp(t, "^403", s.ask(route, string(file), "Authorization: "))
	}
	require.ErrorIs(t, s.Restore(t.Context(), bytes.NewReader(file)), raft.ErrNotLeader)
	s.write("third")
	for _, s := range servers {
		s.hasOnly("first", "second", "third")
		left, _ := os.ReadDir(filepath.Join(s.options.Dir, "restore"))
		assert.Empty(t, left)
	}
}

// The server that was down has never had the file, and may be the one to finish.
func TestALaterLeaderFinishesARestoreWithAFileThatItFetches(t *testing.T) {
	t.Parallel()
	servers := byRole(trio(t))
	servers[0].write("saved")
	file := servers[0].save()
	servers[0].write("replaced")
	// In place of a leader that dies once the decision is committed.
	const id = "AAAAAAAAAAAAAAAA"
	require.NoError(t, os.Mkdir(filepath.Join(servers[2].options.Dir, "restore"), 0o700))
	decision := `{"format":1,"op":"restore","restore":{"id":"` + id + `","backup":{"index":3},"config":{"min_quorum":2}}}`
	require.NoError(t, servers[0].Raft().ApplyLog(raft.Log{Data: []byte(decision), Extensions: []byte("autopilot/node")}, 0).Error())

	servers[0].logs("no voter that answers has the backup")
	assert.Equal(t, "503 not applied: a backup is being restored", servers[1].ask("POST /write", "held"))
	assert.ErrorContains(t, servers[1].client().Pause(t.Context()), "a backup is being restored")
	servers[1].sees("the reason", func(s autopilot.State) bool { return strings.Contains(s.Problem, "a backup is being restored") })

	staged := filepath.Join(servers[2].options.Dir, "restore", id)
	require.NoError(t, errors.Join(os.WriteFile(staged+"~", file, 0o600), os.Rename(staged+"~", staged)))
	servers[1].write("later")
	for _, s := range servers {
		s.hasOnly("saved", "later")
	}
}

var backupMiB = flag.Int64("backup-mib", 48, "the size of the backup whose use of memory is measured")

// A filler is an FSM whose snapshots are as large as it is told, and take no memory.
type filler struct{ size, restored atomic.Int64 }

func (*filler) Apply(*raft.Log) any                   { return nil }
func (f *filler) Snapshot() (raft.FSMSnapshot, error) { return f, nil }
func (*filler) Release()                              {}
func (*filler) Read(b []byte) (int, error)            { clear(b); return len(b), nil }

func (f *filler) Persist(sink raft.SnapshotSink) error {
	_, err := io.CopyN(sink, f, f.size.Load())
	return err
}

func (f *filler) Restore(from io.ReadCloser) error {
	n, err := io.Copy(io.Discard, from)
	f.restored.Store(n)
	return err
}

// It is not parallel, as it measures the whole process: three servers, of which one forwards, and the client.
func TestBackupsAreStreamed(t *testing.T) {
	size, fillers := *backupMiB<<20, map[raft.ServerID]*filler{"a": {}, "b": {}, "c": {}}
	servers := byRole(trio(t, func(o *node.Options) { o.FSM, o.Raft = fillers[o.ID], nil }))
	fillers[servers[0].ID()].size.Store(size)
	file, err := os.Create(filepath.Join(t.TempDir(), "backup"))
	require.NoError(t, err)
	defer file.Close()

	var peak uint64
	var watching sync.WaitGroup
	done := make(chan struct{})
	watching.Go(func() {
		for m := new(runtime.MemStats); ; peak = max(peak, m.HeapInuse+m.StackInuse) {
			select {
			case <-done:
				return
			case <-time.After(20 * time.Millisecond):
				runtime.ReadMemStats(m)
			}
		}
	})
	info, saveErr := servers[1].client().SaveBackup(t.Context(), file)
	fillers[servers[0].ID()].size.Store(0)
	_, seekErr := file.Seek(0, io.SeekStart)
	err = errors.Join(saveErr, seekErr, servers[1].client().RestoreBackup(t.Context(), file))
	close(done)
	watching.Wait()
	require.NoError(t, err)
	assert.GreaterOrEqual(t, info.Size, size)
	for _, f := range fillers {
		assert.Equal(t, size, f.restored.Load())
	}
	t.Logf("%d MiB took %d MiB of memory", size>>20, peak>>20)
	assert.Less(t, peak>>20, uint64(40))
}

func TestANewServerJoinsANamedClusterAfterItsRecovery(t *testing.T) {
	t.Parallel()
	all := optionsFor(t, 4, func(o *node.Options) { o.WithoutGossip, o.Cluster, o.Expect, o.Join = true, "orders", 3, o.Join[:3] })
	servers := byRole(form(t, all[:3]))
	kept := servers[0]
	kept.write("x")
	order := operator.Recovery{Keep: kept.ID(), From: "orders", Identity: "orders+AAAAAA"}
	require.ErrorContains(t, kept.client().Recover(t.Context(), order, kept.ID(), kept.Raft().LastIndex()), "has a leader")
	servers[1].stop()
	servers[2].stop()
	eventually(t, "it has no leader", func() bool { return kept.Autopilot().Standing().Reason != "" })
	last := kept.Raft().LastIndex()
	require.ErrorContains(t, kept.client().Recover(t.Context(), order, "z", last), `not "z"`)
	require.ErrorContains(t, kept.client().Recover(t.Context(), order, kept.ID(), last-1), "has changed since it was asked")
	require.NoError(t, kept.client().Recover(t.Context(), order, kept.ID(), last))
	<-kept.Done()
	require.ErrorContains(t, kept.Err(), "start it again")

	kept = kept.restart().restart()
	assert.Equal(t, order.Identity, kept.seesVoters(1).Identity)
	assert.Equal(t, last+1, kept.event(operator.EventRecovery).Index)
	all[3].Join = []string{kept.Address()}
	all[3].Expect = 0
	late := start(t, all[3])
	late.has("x")
	assert.Equal(t, order.Identity, late.restart().Autopilot().Standing().Identity)
}
