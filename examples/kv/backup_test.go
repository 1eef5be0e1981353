//go:build unix

package main

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/output"
	"github.com/autopilot/autopilot/operator"
)

func (p *process) client() operator.Client {
	return operator.Client{URL: "http://" + p.http, Token: token}
}

// lead has p lead, so that a read shows its own copy.
func (p *process) lead() *process {
	p.t.Helper()
	waitFor(p.t, func(c *assert.CollectT) {
		require.NoError(c, p.client().Transfer(p.t.Context(), raft.ServerID(p.id)))
		require.EqualValues(c, p.id, stateAt(c, p, "state").Leader)
	})
	return p
}

const quick = "{server_stabilization_time: 200ms}"

func TestRunbookBacksUpAndRestores(t *testing.T) {
	t.Parallel()
	home := t.TempDir()
	nodes := leaderFirst(named(t, home, 3, "--config", write(t, home, "c.yaml", quick)))
	at := func(p *process, script string) (string, error) {
		return shell(home, "export AUTOPILOT_ADDR="+p.http+"\n"+script)
	}
	must := func(p *process, script string) string {
		out, err := at(p, script)
		require.NoError(t, err, out)
		return out
	}
	refused := func(script, cause string) {
		out, err := at(nodes[1], script)
		require.Error(t, err, out)
		assert.Contains(t, out, cause)
	}
	saving, restore := scriptsIn(t, runbook, "Back up"), scriptsIn(t, runbook, "Restore")[0]
	nodes[0].put("k", "saved")
	must(nodes[0], "autopilot config set retired=[m1]")
	assert.Regexp(t, `saved kv.backup: .* of the cluster `+nodes[0].identity()+`.*\nkv.backup is sound`, must(nodes[1], saving[0]))

	nightly := strings.NewReplacer("30 2 * * * ", "", "/var/backups/", "", "/etc/autopilot/", "", "10.0.0.1:8500,10.0.0.2:8500", nodes[2].http, "--keep 7", "--keep 3").Replace(saving[1])
	write(t, home, "token", token+"\n")
	must(nodes[0], strings.Repeat(nightly, 4))
	refused("AUTOPILOT_TOKEN= autopilot backup save kv.backup", "permission denied")
	refused("autopilot backup save c.yaml", "c.yaml is there, and is not replaced")
	files, err := filepath.Glob(filepath.Join(home, "kv.*"))
	require.NoError(t, err)
	assert.Equal(t, []string{home + "/kv.backup", home + "/kv.backup.1", home + "/kv.backup.2"}, files)

	nodes[0].put("k", "later")
	must(nodes[0], "autopilot config set retired=[] max_trailing_logs=999")
	refused("echo no | "+restore, "nothing has been changed")
	refused("head -c 200 kv.backup > cut; autopilot backup restore cut --yes", "cut: the backup cannot be used: it is cut short")
	refused("cat cut | autopilot backup restore - --yes", "it is cut short")
	nodes[0].reads("k", "later")
	assert.Regexp(t, `replaces +all data of the cluster `+nodes[0].identity(), must(nodes[1], "echo yes | "+restore))
	for _, p := range nodes {
		p.lead().reads("k", "saved")
		assert.EqualValues(t, 999, p.healthy(3).Config.MaxTrailingLogs, "kv's own Config is written back")
	}
	nodes[2].tells("", `all data is replaced with a backup .* writes from index \d+ on may be missing`)

	// A new cluster has the ID that the backup's Config retires.
	other := start(t, t.TempDir(), "--id", "m1", "--bootstrap").ready()
	assert.Contains(t, must(other, "autopilot backup save - --addr "+nodes[0].http+" >piped; autopilot backup restore - --yes <piped"), "the backup is of another cluster")
	other.reads("k", "saved")
	must(other, "autopilot backup restore kv.backup --yes")
	assert.Empty(t, other.healthy(1).Config.Retired)
}

// A moment is when a server has a file, or has logged a line once more.
type moment struct {
	file, line string
	victim     int  // 0 is the leader, and 3 the command line
	cutOff     bool // the others stand still from then until it is killed
	alone      bool // the next leader then loses its follower at once, and needs the one that was killed
}

func TestAKillAtAnyPointOfARestoreLeavesTheOldDataOrTheNew(t *testing.T) {
	t.Parallel()
	require.NoError(t, buildCLI())
	moments := []moment{{line: "replacing all data", cutOff: true}}
	random := rand.New(rand.NewPCG(1, 0))
	if *procedures {
		moments = append(moments, []moment{
			{file: "restore/*.partial"}, {file: "restore/undo"}, {file: "restore/*", victim: 1},
			{line: "replacing all data"}, {line: "replacing all data", cutOff: true, alone: true}, {line: "replacing all data", victim: 3},
			{line: "copied to local snapshot"}, {line: "restored user snapshot"},
		}...)
		for range *kills {
			moments = append(moments, moment{victim: random.IntN(4), cutOff: random.IntN(4) == 0})
		}
	}
	home := t.TempDir()
	nodes := leaderFirst(named(t, home, 3, "--config", write(t, home, "c.yaml", quick)))
	keys, filling := []string{"a", "b", "c", "d"}, strings.Repeat("x", 500<<10)
	for _, key := range keys {
		nodes[0].put(key, "saved"+filling)
	}
	cli(t, "autopilot backup save "+home+"/b --addr "+nodes[0].http+"; autopilot config set max_trailing_logs=999 --addr "+nodes[0].http)

	var took time.Duration
	for i, m := range slices.Insert(moments, 0, moment{victim: -1}) {
		nodes = leaderFirst(nodes)
		for _, key := range append(keys, "unsaved") {
			nodes[0].put(key, "old")
		}
		watched, began := nodes[max(0, m.victim)%3], time.Now()
		seen := strings.Count(watched.log.String(), m.line)
		var out output.Buffer
		command := shellCommand(home, "exec autopilot backup restore b --yes --addr "+nodes[2].http)
		command.Stdout, command.Stderr = &out, &out
		require.NoError(t, command.Start())
		ended := make(chan error, 1)
		go func() { ended <- command.Wait() }()
		delay := time.Duration(random.Float64() * float64(took))
		for reached := false; !reached && len(ended) == 0; time.Sleep(200 * time.Microsecond) {
			switch files, _ := filepath.Glob(filepath.Join(watched.dir, m.file)); {
			case m.file != "":
				reached = len(files) > 0
			case m.line != "":
				reached = strings.Count(watched.log.String(), m.line) > seen
			default:
				reached = m.victim >= 0 && time.Since(began) > delay
			}
		}
		switch m.victim {
		case -1:
			took = time.Since(began)
		case 3:
			_ = command.Process.Kill() // it may have ended
		default:
			others := slices.Delete(slices.Clone(nodes), m.victim, m.victim+1)
			if m.cutOff {
				others[0].signal(syscall.SIGSTOP)
				others[1].signal(syscall.SIGSTOP)
				time.Sleep(300 * time.Millisecond)
			}
			watched.stop(syscall.SIGKILL)
			if m.cutOff { // they must not find the snapshot in their sockets, and they elect a leader before it returns
				for j, p := range others {
					p.stop(syscall.SIGKILL)
					others[j] = p.again()
				}
				if m.alone {
					eventually(t, "a new leader", func() bool {
						return len(others[0].lines("entering leader"))+len(others[1].lines("entering leader")) > 0
					})
					if len(others[0].lines("entering leader")) == 0 {
						slices.Reverse(others)
					}
					others[1].stop(syscall.SIGKILL)
				} else {
					others[0].put("elected", "")
				}
			}
			nodes = append(slices.Clone(others), watched.again())
			if m.alone {
				nodes[0].put("elected", "")
				nodes[1] = nodes[1].again()
			}
		}
		err := <-ended

		waitFor(t, func(c *assert.CollectT) {
			s := stateAt(c, nodes[0], "state")
			require.True(c, s.Healthy && s.Problem == "" && !s.Config.Paused, "%+v", s.Servers)
			require.EqualValues(c, 999, s.Config.MaxTrailingLogs)
			require.Len(c, s.With(autopilot.Voter), 3)
		})
		nodes[0].put("afterwards", fmt.Sprint(i))
		status, _ := nodes[0].do("GET", "/kv/unsaved", "")
		restored := status == http.StatusNotFound
		t.Logf("%+v: restored is %t, and the command ends with %v", m, restored, err)
		require.True(t, restored || err != nil, out.String())
		require.False(t, restored && strings.Contains(out.String(), "nothing has been changed"), out.String())
		require.True(t, restored || m.line == "", "it had been decided on")
		for _, p := range nodes {
			p.lead().reads("afterwards", fmt.Sprint(i))
			p.reads("unsaved", map[bool]string{false: "old"}[restored])
			for _, key := range keys {
				p.reads(key, map[bool]string{false: "old", true: "saved" + filling}[restored])
			}
		}
	}
}

// startThroughKills starts a server again and again, and lets it live a little longer each time, until it has started.
func (p *process) startThroughKills() *process {
	args := slices.Concat(p.args, []string{"--raft", p.raft, "--gossip", p.gossip, "--http", p.http})
	for life := time.Millisecond; ; life += life/8 + 500*time.Microsecond {
		next := today.spawn(p.t, p.dir, args...)
		time.Sleep(life)
		next.stop(syscall.SIGKILL)
		require.False(p.t, next.cmd.ProcessState.Exited(), next.log.String())
		if startedLine.MatchString(next.log.String()) {
			return p.again()
		}
	}
}

func (p *process) stopsForARecovery() {
	p.t.Helper()
	p.logs("start it again to finish")
	<-p.exited
	require.Equal(p.t, 1, p.cmd.ProcessState.ExitCode())
}

// Two of four voters lose their disks, and the command is cut off after its first order.
func TestAKillAtAnyPointOfARecoveryLosesNothing(t *testing.T) {
	t.Parallel()
	home := t.TempDir()
	nodes := leaderFirst(named(t, home, 4, "--config", write(t, home, "c.yaml", "{min_quorum: 4, server_stabilization_time: 200ms}")))
	nodes[3].stop(syscall.SIGKILL)
	nodes[0].put("k", "v")
	nodes[0], nodes[2] = nodes[2], nodes[0] // the first two have the write, and the leader is to be wiped
	old := nodes[0].identity()
	for _, p := range nodes {
		p.stop(syscall.SIGKILL)
	}
	nodes[2].wipe()
	nodes[3].wipe()
	command := "autopilot recover"
	for i, p := range nodes {
		nodes[i] = p.again(joining(nodes...)...)
		command += " " + p.http
	}
	var plan string
	waitFor(t, func(c *assert.CollectT) {
		var err error
		plan, err = shell(home, command)
		require.NoError(c, err, plan)
		require.Len(c, get[operator.Status](c, nodes[0], "state").Standing.EmptyVoters, 2)
	})
	keep := slices.IndexFunc(nodes, func(p *process) bool { return strings.Contains(plan, "Keep "+p.id) })
	require.Less(t, keep, 2, plan)
	status, err := nodes[keep].client().Status(t.Context())
	require.NoError(t, err)
	order := operator.Recovery{Keep: status.ID, From: old, Identity: "new", Join: nodes[keep].gossip}
	require.NoError(t, nodes[keep].client().Recover(t.Context(), order, status.ID, status.Standing.LastIndex))
	nodes[keep].stopsForARecovery()
	log, err := os.ReadFile(filepath.Join(nodes[keep].dir, "raft.db"))
	require.NoError(t, err)
	out, err := shell(home, command+" --apply --yes")
	require.Error(t, err)
	require.Contains(t, out, "so start it")
	nodes[keep] = nodes[keep].startThroughKills()

	assert.Contains(t, cli(t, command+" --apply --yes"), "has been recovered from "+nodes[keep].id)
	for i, p := range nodes {
		if i != keep {
			p.stopsForARecovery()
			nodes[i] = p.startThroughKills()
		}
	}
	assert.Equal(t, "new", nodes[0].healthy(4).Identity)
	for i, p := range nodes {
		p.lead().reads("k", "v")
		aside, _ := filepath.Glob(filepath.Join(p.dir, "before-recovery-*", "raft.db"))
		require.Len(t, aside, 1)
		kept, err := os.ReadFile(aside[0])
		require.NoError(t, err)
		assert.Equal(t, i < 2, bytes.Contains(kept, []byte(`"key":"k"`)), "its old data is set aside")
		assert.True(t, i != keep || len(kept) == len(log))
	}
	assert.Len(t, regexp.MustCompile("recovered from").FindAllString(nodes[3].tells("", "recovered from"), -1), 1)
}
