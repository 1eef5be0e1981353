//go:build unix

package main

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// These mostly wait for elections, so they all run at once, which t.Parallel would not have them do.
// So many processes would starve another test's, so none runs beside them.
func TestOneHistory(t *testing.T) {
	var all sync.WaitGroup
	defer all.Wait()
	for name, test := range map[string]func(*testing.T){
		"a wiped voter":                 wipedVoterElectsNobody,
		"a wiped majority":              wipedMajorityIsRecovered,
		"a reused address":              func(t *testing.T) { addressIsReused(t, "", "") },
		"a reused address, another key": func(t *testing.T) { addressIsReused(t, "0123456789abcdef", "fedcba9876543210") },
		"a cold start":                  lateServersKeepTheirPlaces,
		"a lost quorum":                 runbookRecoversALostQuorum,
		"a crash in the bootstrap":      clusterFormsAfterACrashInItsBootstrap,
		"a copy of the cluster":         copyLeavesTheOriginalAlone,
		"a damaged folder":              damagedFolderIsRefused,
		"an ignored config":             ignoredConfigIsNamed,
		"a frozen leader":               frozenLeaderInventsNothing,
		"every process killed":          outageOfEveryProcessIsRecorded,
		"every disk full":               statusTellsWhyThereIsNoLeader,
		"the history of events":         eventsOutlastLeadersRestartsAndTheQuorum,
	} {
		all.Go(func() { t.Run(name, test) })
	}
}

func waitFor(t *testing.T, met func(c *assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, met, time.Minute, 100*time.Millisecond)
}

// named starts a cluster of n1, n2 and so on, in the folders of those names in dir. Each is told to
// join all that have started before it.
func named(t *testing.T, dir string, size int, args ...string) (nodes []*process) {
	args = append(args, "--bootstrap-expect", fmt.Sprint(size))
	for i := range size {
		id := fmt.Sprint("n", i+1)
		nodes = append(nodes, start(t, filepath.Join(dir, id), slices.Concat(args, []string{"--id", id}, joining(nodes...))...))
	}
	return nodes
}

func joining(nodes ...*process) (args []string) {
	for _, p := range nodes {
		args = append(args, "--join", p.gossip)
	}
	return args
}

// healthy waits until the cluster of p has so many healthy voters, and returns its State.
func (p *process) healthy(voters int) (s *autopilot.State) {
	p.t.Helper()
	waitFor(p.t, func(c *assert.CollectT) {
		s = stateAt(c, p, "state")
		require.True(c, s.Healthy)
		require.Len(c, s.With(autopilot.Voter), voters)
	})
	return s
}

// leaderFirst waits until the nodes are healthy voters.
func leaderFirst(nodes []*process) []*process {
	leader := nodes[0].healthy(len(nodes)).Leader
	i := slices.IndexFunc(nodes, func(p *process) bool { return p.id == string(leader) })
	return slices.Concat(nodes[i:], nodes[:i])
}

func (p *process) put(key, value string) {
	p.t.Helper()
	eventually(p.t, "a write", func() bool { status, _ := p.do("PUT", "/kv/"+key, value); return status == http.StatusNoContent })
}

// reads checks the first answer that a leader gives. An empty want is for a key that is not there.
func (p *process) reads(key, want string) {
	p.t.Helper()
	var status int
	var value string
	eventually(p.t, "a read", func() bool {
		status, value = p.do("GET", "/kv/"+key, "")
		return status == http.StatusOK || status == http.StatusNotFound
	})
	if status == http.StatusNotFound {
		value = ""
	}
	require.Equal(p.t, want, value, "%s at %s", key, p.id)
}

func (p *process) identity() string {
	p.t.Helper()
	const line = `cluster has an identity: identity="?([^"\s]+)`
	p.logs(line)
	return regexp.MustCompile(line).FindStringSubmatch(p.log.String())[1]
}

func (p *process) seesStranger(identity string) {
	p.t.Helper()
	waitFor(p.t, func(c *assert.CollectT) {
		var strangers []autopilot.Stranger
		if status := get[operator.Status](c, p, "state"); status.Standing != nil {
			strangers = status.Standing.Strangers
		} else if status.State != nil {
			strangers = status.State.Strangers
		}
		require.True(c, slices.ContainsFunc(strangers, func(s autopilot.Stranger) bool { return s.Identity == identity }), "%s sees %v", p.id, strangers)
	})
}

func (p *process) wipe() *process {
	p.stop(syscall.SIGKILL)
	require.NoError(p.t, os.RemoveAll(p.dir))
	return p
}

func wipedVoterElectsNobody(t *testing.T) {
	nodes := leaderFirst(named(t, t.TempDir(), 3))
	a, b, c := nodes[0], nodes[1], nodes[2]
	c.stop(syscall.SIGKILL)
	a.put("k", "v")
	a.stop(syscall.SIGKILL)
	b, c = b.wipe().again(joining(a, c)...), c.again(joining(a, b)...)

	c.logs("no leader: reason=.*cannot reach " + a.id + ".*" + b.id + " started with an empty disk|entering leader state")
	for _, p := range []*process{b, c} {
		require.Empty(t, p.lines("entering leader state|bootstrapped"))
		waitFor(t, func(c *assert.CollectT) {
			own := get[operator.Status](c, p, "state").Standing
			require.NotNil(c, own)
			require.Contains(c, own.Reason, "started with an empty disk")
		})
	}
	a = a.again(joining(b, c)...)
	b.reads("k", "v")

	// Beside a working majority it just catches up.
	nodes = leaderFirst([]*process{a, b.ready(), c.ready()})
	wiped := nodes[1].wipe().again(joining(nodes[0])...).ready()
	assert.Equal(t, a.identity(), wiped.identity())
	wiped.healthy(3)
	wiped.reads("k", "v")
}

func addressIsReused(t *testing.T, oneKey, otherKey string) {
	keyed := func(key string) []string {
		return []string{"--gossip-key", base64.StdEncoding.EncodeToString([]byte(key))}
	}
	other := start(t, t.TempDir(), append(keyed(otherKey), "--bootstrap", "--id", "n1")...)
	nodes := leaderFirst(named(t, t.TempDir(), 3, keyed(oneKey)...))
	one, gone := nodes[0], nodes[slices.IndexFunc(nodes[1:], func(p *process) bool { return p.id != "n1" })+1]
	one.put("one", "1")
	other.put("other", "2")
	identity := one.identity()
	before := map[*process]*autopilot.State{one: one.healthy(3), other: other.healthy(1)}

	// The other cluster's newcomer gets the ID and every address of a server that the first still calls.
	gone.stop(syscall.SIGKILL)
	newcomer := start(t, t.TempDir(), slices.Concat(keyed(otherKey), joining(other),
		[]string{"--id", gone.id, "--raft", gone.raft, "--gossip", gone.gossip, "--http", gone.http})...).ready()
	newcomer.reads("one", "")
	newcomer.reads("other", "2")
	one.seesStranger(other.identity())
	other.seesStranger(identity)

	// Nor do they merge when one is told to join the other.
	newcomer.stop(syscall.SIGKILL)
	newcomer = newcomer.again(joining(nodes...)...).ready()
	if oneKey == otherKey {
		one.logs("a server of another cluster.*address=" + other.gossip + "|a server of another cluster.*address=" + newcomer.gossip)
	}
	for p, members := range map[*process]int{one: 3, other: 2} {
		waitFor(t, func(c *assert.CollectT) {
			s := stateAt(c, p, "state")
			require.Equal(c, before[p].Term, s.Term)
			require.Len(c, s.Servers, members)
			if srv, _ := s.Server(raft.ServerID(gone.id)); p == one {
				require.False(c, srv.Answering)
				require.Equal(c, autopilot.StatusFailed, srv.Status)
			}
		})
	}
	assert.Empty(t, one.lines("raft: updating configuration"))
	one.reads("one", "1")
	one.reads("other", "")
	newcomer.reads("one", "")
	assert.Contains(t, cli(t, "autopilot status --addr "+one.http), "of the cluster "+other.identity())
}

// Two of the three folders are started again elsewhere, as for a rehearsal. They have the IDs and the identity of
// the originals, and the address of the third.
func copyLeavesTheOriginalAlone(t *testing.T) {
	nodes := leaderFirst(named(t, t.TempDir(), 3))
	nodes[0].put("before", "1")
	copyOf := func(p *process) string {
		p.signal(syscall.SIGSTOP) // as a snapshot of the disk would have it
		defer p.signal(syscall.SIGCONT)
		dir := t.TempDir()
		require.NoError(t, os.CopyFS(dir, os.DirFS(p.dir)))
		return dir
	}
	first, second, third := copyOf(nodes[0]), copyOf(nodes[1]), nodes[2]
	term := third.healthy(3).Term

	x := start(t, first)
	waitFor(t, func(c *assert.CollectT) {
		own := get[operator.Status](c, x, "state").Standing
		require.NotNil(c, own)
		require.ElementsMatch(c, []raft.ServerID{raft.ServerID(nodes[1].id), raft.ServerID(third.id)}, own.Unmet)
		require.Contains(c, own.Reason, "its data may be a copy")
	})
	y := start(t, second, joining(x)...)
	x.put("copy", "2")
	x.reads("before", "1")

	// They go on leaving it alone after a restart at the same addresses.
	x.stop(syscall.SIGKILL)
	y.stop(syscall.SIGKILL)
	x, y = x.again(), y.again()
	y.put("copy", "3")

	nodes[0].put("after", "4")
	assert.Equal(t, term, third.healthy(3).Term)
	waitFor(t, func(c *assert.CollectT) { // a read shows only the leader's copy
		require.NoError(c, operator.Client{URL: "http://" + third.http, Token: token}.Transfer(t.Context(), raft.ServerID(third.id)))
	})
	third.reads("after", "4")
	third.reads("copy", "")
	x.reads("after", "")
}

// Every voter is there, and two of the three have lost their disks.
func wipedMajorityIsRecovered(t *testing.T) {
	nodes := leaderFirst(named(t, t.TempDir(), 3, "--config", write(t, t.TempDir(), "c.yaml", "{server_stabilization_time: 500ms}")))
	a := nodes[0]
	a.put("k", "v")
	a.stop(syscall.SIGKILL)
	nodes[1].wipe()
	nodes[2].wipe()
	a = a.again()
	b, c := nodes[1].again(joining(a)...), nodes[2].again(joining(a)...)
	a.logs("no leader: reason=.*waits for a recovery by hand|entering leader state")
	require.Empty(t, a.lines("entering leader state"))

	var plan struct {
		Keep  string
		Peers json.RawMessage
	}
	require.NoError(t, json.Unmarshal([]byte(cli(t, fmt.Sprint("autopilot recover --json ", a.http, " ", b.http, " ", c.http))), &plan))
	require.Equal(t, a.id, plan.Keep)
	a.stop(syscall.SIGTERM)
	b.wipe()
	c.wipe()
	write(t, a.dir, "peers.json", string(plan.Peers))
	a = a.again()
	b.again()
	c.again().healthy(3)
	a.reads("k", "v")
}

func lateServersKeepTheirPlaces(t *testing.T) {
	nodes := named(t, t.TempDir(), 5, "--config", write(t, t.TempDir(), "c.yaml", "{stale_grace: 500ms, server_stabilization_time: 500ms}"))
	nodes[0].healthy(5)
	for _, p := range nodes {
		p.ready()
	}
	for _, p := range nodes {
		p.stop(syscall.SIGKILL)
	}
	for i, p := range nodes[:3] {
		nodes[i] = p.again()
	}
	var s *autopilot.State
	waitFor(t, func(c *assert.CollectT) {
		s = stateAt(c, nodes[0], "state")
		require.Empty(c, s.Problem)
		require.Greater(c, s.Time.Sub(s.Elected), 3*time.Second)
	})
	for _, id := range []raft.ServerID{"n4", "n5"} {
		srv, _ := s.Server(id)
		require.True(t, srv.Failed && !srv.Stale && srv.Suffrage == autopilot.Voter, "%+v", srv)
	}
	nodes[3].again()
	nodes[4].again().healthy(5)
	for _, p := range nodes[:3] {
		assert.Empty(t, p.lines("step: action=(remove|demote)"))
	}
}

func clusterFormsAfterACrashInItsBootstrap(t *testing.T) {
	// Only the founder knows where the others are, and it goes down before they have its identity.
	flags := []string{"--bootstrap-expect", "3", "--id"}
	n2 := start(t, t.TempDir(), append(flags, "n2")...)
	n2.stop(syscall.SIGKILL)
	n3 := start(t, t.TempDir(), slices.Concat(flags, []string{"n3"}, joining(n2))...)
	n2 = n2.again(joining(n3)...)
	n2.disk("hung") // or an election might come before the crash
	n3.disk("hung")
	n1 := start(t, t.TempDir(), slices.Concat(flags, []string{"n1"}, joining(n2))...)
	n1.logs("bootstrapped")
	n1.stop(syscall.SIGKILL)
	n2.wipe()
	n3.wipe()

	n2, n3, n1 = n2.again(), n3.again(), n1.again()
	n3.healthy(3)
	assert.Equal(t, []string{n1.identity(), n1.identity()}, []string{n2.identity(), n3.identity()})
}

func damagedFolderIsRefused(t *testing.T) {
	folder := func() (dir, db string) {
		dir = t.TempDir()
		require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/format-1")))
		return dir, filepath.Join(dir, "raft.db")
	}
	whole, err := os.ReadFile("testdata/format-1/raft.db")
	require.NoError(t, err)
	for _, c := range []struct{ why, text string }{
		{"is empty beside node.json", ""},
		{"is damaged", string(whole[:100])},
		{"is cut short", string(whole[:8192])},
		{"is cut short", string(whole[:13000])},
		{"is damaged", strings.Repeat("\x00", len(whole))},
		{"is damaged", string(whole[:8192]) + strings.Repeat("\xff", len(whole)-8192)},
	} {
		dir, db := folder()
		write(t, dir, "raft.db", c.text)
		assert.Contains(t, refuses(t, "raft.db "+c.why, dir, "--bootstrap"), "move the whole folder away")
		after, err := os.ReadFile(db)
		require.True(t, err == nil && string(after) == c.text, "it has changed the file")
	}

	dir, db := folder()
	require.NoError(t, os.Remove(db))
	refuses(t, "raft.db is missing beside node.json", dir, "--bootstrap")
	require.NoFileExists(t, db)
	unused := start(t, t.TempDir())
	unused.stop(syscall.SIGKILL)
	unused.again().stop(syscall.SIGKILL) // one that has never had state is whole
	require.NoError(t, os.Rename(filepath.Join(unused.dir, "raft.db"), db))
	refuses(t, "raft.db is new beside older snapshots", dir)

	dir, _ = folder()
	half := filepath.Join(dir, "snapshots", "2-99-1798212536999.tmp")
	require.NoError(t, os.Mkdir(half, 0o700))
	write(t, half, "state.bin", "{")
	start(t, dir).reads("kept", "from the snapshot")
	assert.NoDirExists(t, half)
}

// The JSON of a Config names reserved, which config set would refuse.
func TestReservationsAreNoDifferenceFromTheConfigFile(t *testing.T) {
	file, stored := autopilot.DefaultConfig(), autopilot.DefaultConfig()
	stored.Reserved = []autopilot.Reservation{{ID: "a", Until: time.Now()}}
	stored.MinQuorum = 5
	inFile, inCluster := differences(file, stored)
	assert.Equal(t, "min_quorum=3", inFile)
	assert.Equal(t, "min_quorum=5", inCluster)
}

func ignoredConfigIsNamed(t *testing.T) {
	file := write(t, t.TempDir(), "c.yaml", "{min_quorum: 1, stale_grace: 45s}")
	first := start(t, t.TempDir(), "--bootstrap", "--config", file).ready()
	waitFor(t, func(c *assert.CollectT) { require.NotZero(c, get[rawConfig](c, first, "config").Index) })
	first.expect(http.StatusNoContent, "", "POST", "/v1/autopilot/pause", "") // which the file says nothing of
	first.stop(syscall.SIGKILL)

	write(t, filepath.Dir(file), "c.yaml", `{min_quorum: 1, stale_grace: 1m, zone_tag: "a b", drained: [x, y], stall_threshold: 9s}`)
	p := first.again()
	p.logs("--config is ignored")
	line := p.lines("--config is ignored")[0]
	assert.Contains(t, line, `cluster="drained= stale_grace=45s stall_threshold=0s zone_tag="`)
	const command = "autopilot config set drained=x,y stale_grace=1m0s stall_threshold=9s zone_tag='a b'"
	require.Contains(t, line, `"`+command+`"`)
	cli(t, command+" --addr "+p.http)
	p.expect(http.StatusOK, `"zone_tag":"a b"`, "GET", "/v1/autopilot/config", "")
	assert.Empty(t, first.lines("--config is ignored"))
}
