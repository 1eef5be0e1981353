//go:build unix

package main

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A fleet is the current process of each of three servers, and all there have been.
type fleet struct {
	t    *testing.T
	args []string

	mu         sync.Mutex
	nodes, all []*process
}

func (f *fleet) node(i int) *process {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.nodes[i]
}

func (f *fleet) set(i int, p *process) *process {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.nodes[i], f.all = p, append(f.all, p)
	return p
}

// joining returns the flags with which server i finds the others.
func (f *fleet) joining(i int) []string {
	return slices.Concat(f.args, []string{"--join", f.node((i + 1) % 3).gossip, "--join", f.node((i + 2) % 3).gossip})
}

// leader returns the position of the server that last said it manages the cluster.
func (f *fleet) leader() (leader int) {
	eventually(f.t, "there is a leader", func() bool {
		leader = slices.IndexFunc([]int{0, 1, 2}, func(i int) bool {
			said := f.node(i).lines("managing the cluster")
			return len(said) > 0 && !strings.Contains(said[len(said)-1], "no longer")
		})
		return leader >= 0
	})
	return leader
}

// steps counts the autopilots' steps that match, in every process so far.
func (f *fleet) steps(pattern string) (n int) {
	for _, p := range f.all {
		n += len(p.lines("autopilot: step: action=" + pattern))
	}
	return n
}

func (f *fleet) awaitStep(action, id string) {
	f.t.Helper()
	eventually(f.t, action+" "+id, func() bool { return f.steps(action+" id="+id) > 0 })
}

// settle waits until every server is ready and takes a write.
func (f *fleet) settle() {
	f.t.Helper()
	for i := range 3 {
		eventually(f.t, "a write", func() bool {
			status, _ := f.node(i).ready().do("PUT", "/kv/probe", "")
			return status == http.StatusNoContent
		})
	}
}

func TestClusterUnderFaults(t *testing.T) {
	t.Parallel()
	began := time.Now()
	config := write(t, t.TempDir(), "config.yaml", "{server_stabilization_time: 1s, stale_grace: 5s, dead_server_threshold: 10s}")
	f := &fleet{t: t, args: []string{"--bootstrap-expect", "3", "--config", config}}
	f.nodes = trio(t, "--config", config)
	f.all = slices.Clone(f.nodes)
	h := record(f)
	phase := func(name string) { f.settle(); t.Logf("%4.1fs  %s", time.Since(began).Seconds(), name) }

	phase("SIGKILL the leader, then a follower")
	for _, offset := range []int{0, 1} {
		i := (f.leader() + offset) % 3
		f.node(i).stop(syscall.SIGKILL)
		time.Sleep(time.Second)
		f.set(i, f.node(i).again(f.joining(i)...))
		f.settle()
	}

	phase("SIGSTOP the leader")
	frozen := f.leader()
	others := []*process{f.node((frozen + 1) % 3), f.node((frozen + 2) % 3)}
	elections := func() int {
		return len(others[0].lines(": managing the cluster")) + len(others[1].lines(": managing the cluster"))
	}
	before := elections()
	f.node(frozen).signal(syscall.SIGSTOP)
	eventually(t, "another server is elected", func() bool { return elections() > before })
	eventually(t, "a write without the frozen leader", func() bool {
		status, _ := others[0].do("PUT", "/kv/probe", "")
		return status == http.StatusNoContent
	})
	f.node(frozen).signal(syscall.SIGCONT)

	phase("restart each in turn")
	for i := range 3 {
		f.node(i).stop(syscall.SIGTERM)
		assert.True(t, f.node(i).cmd.ProcessState.Success())
		f.set(i, f.node(i).again(f.joining(i)...))
		f.settle()
	}
	assert.Zero(t, f.steps("(remove|demote)"), "nobody was removed")
	assert.NotZero(t, f.steps("transfer"), "the leader handed over")

	phase("wipe the first node's disk")
	wiped := f.node(0)
	wiped.stop(syscall.SIGKILL)
	require.NoError(t, os.RemoveAll(wiped.dir))
	f.awaitStep("promote", f.set(0, wiped.again(f.joining(0)...)).id)
	assert.Empty(t, f.node(0).lines("bootstrapped"))

	phase("replace every server")
	for i := range 3 {
		old := f.node(i)
		f.awaitStep("promote", f.set(i, start(t, t.TempDir(), f.joining(i)...)).id)
		old.expect(http.StatusOK, "removed", "POST", "/leave", "")
		old.stop(syscall.SIGTERM)
	}

	phase("restart the whole cluster at new addresses")
	for i := range 3 {
		f.node(i).stop(syscall.SIGKILL)
	}
	f.set(0, start(t, f.node(0).dir, f.args...))
	for i := 1; i < 3; i++ {
		f.set(i, start(t, f.node(i).dir, append(slices.Clone(f.args), "--join", f.node(0).gossip)...))
	}
	for i := range 3 {
		f.awaitStep("readdress", f.node(i).id)
	}

	phase("check")
	h.stop()
	h.check(t, f.node(0))

	// At full strength, the three are all the members there are, and any one can be lost.
	i := f.leader()
	f.node(i).stop(syscall.SIGKILL)
	eventually(t, "a write without the leader", func() bool {
		status, _ := f.node((i+1)%3).do("PUT", "/kv/probe", "")
		return status == http.StatusNoContent
	})
	last := f.set(i, f.node(i).again(f.joining(i)...)).lines("initial configuration")
	for i := range 3 {
		assert.Contains(t, last[0], fmt.Sprintf("Suffrage:Voter ID:%s Address:%s}", f.node(i).id, f.node(i).raft))
	}
	assert.Equal(t, 3, strings.Count(last[0], "Suffrage:"))
	phase("done")
}

// A history is what concurrent clients saw.
type history struct {
	stop func()

	mu           sync.Mutex
	operations   []porcupine.Operation
	acknowledged []string // keys that were written once
}

type call struct{ method, key, value string }

func record(f *fleet) *history {
	ctx, cancel := context.WithCancel(context.Background())
	var clients sync.WaitGroup
	h := &history{stop: func() { cancel(); clients.Wait() }}
	f.t.Cleanup(h.stop)
	epoch := time.Now()
	for client := range 5 {
		clients.Go(func() {
			random := rand.New(rand.NewPCG(uint64(client), 0))
			for n := 0; sleep(ctx, 40*time.Millisecond); n++ {
				c := call{method: []string{"GET", "GET", "GET", "PUT", "PUT", "DELETE"}[random.IntN(6)], key: fmt.Sprint("k", random.IntN(4))}
				if client == 0 {
					c = call{method: "PUT", key: fmt.Sprint("once", n)}
				}
				if c.method == "PUT" {
					c.value = fmt.Sprint(client, "-", n)
				}
				begin := time.Since(epoch)
				status, reply := f.node(random.IntN(3)).within(2*time.Second, c.method, "/kv/"+c.key, c.value)
				h.add(c, status, reply, begin, time.Since(epoch))
			}
		})
	}
	return h
}

func (h *history) add(c call, status int, reply string, begin, end time.Duration) {
	op := porcupine.Operation{Input: c, Call: int64(begin), Return: int64(end), Output: ""}
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case status == http.StatusOK:
		op.Output = reply
	case status == http.StatusNoContent && strings.HasPrefix(c.key, "once"):
		h.acknowledged = append(h.acknowledged, c.key)
	case status == http.StatusNoContent, status == http.StatusNotFound:
	case c.method == "GET", status == http.StatusServiceUnavailable, strings.Contains(reply, "connection refused"):
		return
	default:
		op.Return = math.MaxInt64 // it may take effect at any time
	}
	h.operations = append(h.operations, op)
}

func (h *history) check(t *testing.T, p *process) {
	result := porcupine.CheckOperationsTimeout(porcupine.Model{
		Partition: func(all []porcupine.Operation) (parts [][]porcupine.Operation) {
			position := map[string]int{}
			for _, op := range all {
				key := op.Input.(call).key
				if _, known := position[key]; !known {
					position[key], parts = len(parts), append(parts, nil)
				}
				parts[position[key]] = append(parts[position[key]], op)
			}
			return parts
		},
		Init: func() any { return "" },
		Step: func(state, input, output any) (bool, any) {
			if c := input.(call); c.method != "GET" {
				return true, c.value
			}
			return state == output, state
		},
	}, h.operations, time.Minute)
	assert.Equal(t, porcupine.Ok, result)

	t.Logf("%d operations, and %d acknowledged keys to read back", len(h.operations), len(h.acknowledged))
	assert.Greater(t, len(h.acknowledged), 50)
	var readers sync.WaitGroup
	for keys := range slices.Chunk(h.acknowledged, 50) {
		readers.Go(func() {
			for _, key := range keys {
				status, reply := p.do("GET", "/kv/"+key, "")
				assert.Equal(t, http.StatusOK, status, "%s: %s", key, reply)
			}
		})
	}
	readers.Wait()
}
