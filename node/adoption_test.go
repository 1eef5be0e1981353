package node_test

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/node"
)

// startPlain runs raft as a program does that has never heard of this module.
func startPlain(t *testing.T, o node.Options) (_ *raft.Raft, stop func()) {
	conf := quickRaft()
	conf.LocalID, conf.Logger = o.ID, hclog.NewNullLogger()
	bolt, err := raftboltdb.NewBoltStore(filepath.Join(o.Dir, "raft.db"))
	require.NoError(t, err)
	snapshots, err := raft.NewFileSnapshotStore(o.Dir, 2, io.Discard)
	require.NoError(t, err)
	transport, err := raft.NewTCPTransport(o.Address, nil, 3, time.Second, io.Discard)
	require.NoError(t, err)
	r, err := raft.NewRaft(conf, new(journal), bolt, bolt, snapshots, transport)
	require.NoError(t, err)
	stop = sync.OnceFunc(func() { _ = r.Shutdown().Error(); bolt.Close() })
	t.Cleanup(stop)
	return r, stop
}

func TestAPlainRaftProgramAdoptsNodeOneServerAtATimeUnderWrites(t *testing.T) {
	t.Parallel()
	all := optionsFor(t, 3, func(o *node.Options) { o.Secret, o.Expect = nil, 0 })
	var (
		mu      sync.Mutex
		rafts   []*raft.Raft
		written []string
		stops   []func()
		first   raft.Configuration
	)
	for _, o := range all {
		r, stop := startPlain(t, o)
		rafts, stops = append(rafts, r), append(stops, stop)
		first.Servers = append(first.Servers, raft.Server{ID: o.ID, Address: raft.ServerAddress(o.Address)})
	}
	require.NoError(t, rafts[0].BootstrapCluster(first).Error())
	now := func() ([]*raft.Raft, []string) {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(rafts), slices.Clone(written)
	}
	var writer sync.WaitGroup
	t.Cleanup(writer.Wait)
	writer.Go(func() {
		for i := 0; t.Context().Err() == nil; i++ {
			current, _ := now()
			if line := fmt.Sprint(i); node.Await(t.Context(), current[i%3].Apply([]byte("write "+line), time.Second)) == nil {
				mu.Lock()
				written = append(written, line)
				mu.Unlock()
			}
			time.Sleep(2 * time.Millisecond)
		}
	})
	writesGoOn := func() []string {
		_, before := now()
		eventually(t, "further writes", func() bool { _, after := now(); return len(after) > len(before)+20 })
		return before
	}

	var servers []*server
	for i, o := range all {
		writesGoOn()
		eventually(t, "a snapshot from before node", func() bool { return rafts[i].Snapshot().Error() == nil })
		stops[i]()
		s := start(t, o)
		mu.Lock()
		rafts[i], servers = s.Raft(), append(servers, s)
		mu.Unlock()
		s.has(writesGoOn()...)
		if i == len(all)-1 {
			break
		}

		eventually(t, "node leads, and refuses an edit for the sake of the others", func() bool {
			for _, r := range rafts {
				if r != s.Raft() && r.State() == raft.Leader {
					_ = r.LeadershipTransferToServer(s.ID(), raft.ServerAddress(s.Address())).Error() // or it is tried again
				}
			}
			err := s.client().Pause(t.Context())
			require.Error(t, err)
			return strings.Contains(err.Error(), "waits for "+[]string{"b, c", "c"}[i]+";")
		})
		s.logs("the Config cannot be stored or changed yet")
		taken := s.Raft().Snapshot()
		require.NoError(t, taken.Error())
		_, contents, err := taken.Open()
		require.NoError(t, err)
		require.NoError(t, new(journal).Restore(contents), "a server without node can read the snapshot")
		contents.Close()
	}
	eventually(t, "the first entry is written unasked", func() bool { _, index, _ := servers[0].ConfigStore().Load(t.Context()); return index > 0 })
	servers[1].pause()
	for _, s := range servers {
		s.has(writesGoOn()...)
		assert.False(t, slices.ContainsFunc(s.Autopilot().Steps(), func(step autopilot.Step) bool { return step.Action != autopilot.ActionTransfer }))
	}
	servers[0].seesVoters(3)
}

// A batching journal has raft's two optional abilities.
type batching struct {
	*journal
	configurations, batches chan int
}

func (b batching) ApplyBatch(logs []*raft.Log) (responses []any) {
	b.batches <- len(logs)
	for _, l := range logs {
		if l.Type == raft.LogCommand {
			responses = append(responses, b.Apply(l))
		} else {
			b.StoreConfiguration(l.Index, raft.DecodeConfiguration(l.Data))
			responses = append(responses, nil)
		}
	}
	return responses
}

func (b batching) StoreConfiguration(_ uint64, c raft.Configuration) {
	b.configurations <- len(c.Servers)
}

func TestTheFSMKeepsItsOptionalAbilities(t *testing.T) {
	t.Parallel()
	for _, batches := range []bool{false, true} {
		app := batching{new(journal), make(chan int, 10), make(chan int, 1000)}
		s := form(t, optionsFor(t, 1, func(o *node.Options) {
			if o.FSM = app; !batches {
				o.FSM = struct{ raft.ConfigurationStore }{app}
			}
		}))[0]
		assert.Equal(t, 1, <-app.configurations)

		var editor sync.WaitGroup
		editor.Go(func() { // its entries come to lie among the application's
			for range 20 {
				c, index, _ := s.ConfigStore().Load(t.Context())
				_, err := s.ConfigStore().CompareAndSet(t.Context(), c, index)
				assert.NoError(t, err)
			}
		})
		var futures []raft.ApplyFuture
		for range 500 {
			futures = append(futures, s.Raft().Apply([]byte("write x"), 0))
		}
		for i, f := range futures {
			require.NoError(t, f.Error())
			require.Equal(t, i+1, f.Response())
		}
		editor.Wait()
		assert.Equal(t, batches, len(app.batches) > 0)
	}
}

func TestTheConfigIsKeptWhereRaftRestoresNoSnapshot(t *testing.T) {
	t.Parallel()
	s := form(t, optionsFor(t, 1, func(o *node.Options) { o.Raft.NoSnapshotRestoreOnStart = true }))[0]
	s.pause()
	s.write("x")
	require.NoError(t, s.Raft().Snapshot().Error())
	s = s.restart()
	assert.True(t, s.seesVoters(1).Config.Paused)
	assert.Empty(t, s.journal.all(), "that is left to the application")
}

func TestStateWithoutAnIDIsRefused(t *testing.T) {
	t.Parallel()
	s := form(t, optionsFor(t, 1))[0]
	s.stop()
	o := s.options
	o.ID, o.FSM = "", new(journal)
	require.NoError(t, os.Remove(filepath.Join(o.Dir, "node.json")))
	_, err := node.Start(t.Context(), o)
	require.ErrorContains(t, err, "start this server once with the ID that it has in the cluster")
}
