package fleet_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/minifleet"
	"github.com/autopilot/autopilot/placement"
	"github.com/autopilot/autopilot/placement/fleet"
)

// A rig is real raft groups under a Controller on each control node, in virtual time. Throughout,
// it checks what must hold of every write.
type rig struct {
	*minifleet.System
	t           *testing.T
	options     fleet.Options
	shards      []string
	controllers map[raft.ServerID]*fleet.Controller
	stops       map[raft.ServerID]func()
	late        sync.WaitGroup
	reads       atomic.Int64 // of the hosts, the shards and States
	marked      sync.Map     // the shards that the test has marked for deletion

	mu       sync.Mutex
	writes   []write // that were tried
	founders map[string][]raft.Server
	fault    func(context.Context, write, func() error) error // decides whether and when a write arrives
	distort  func(*autopilot.State)
	onAsk    func(ctx context.Context, shard string) error // comes before each call to State
}

type write struct {
	kind string // roster, create, bootstrap, delete or leader
	fleet.Fence
	host string
	at   time.Time
}

var threeZones = map[string]string{"placement:member": "3", "placement:vary": "zone"}

// host is in the zone that its ID begins with.
func host(id string) placement.Host {
	return placement.Host{ID: id, Tags: map[string]string{"zone": id[:1]}}
}

func down(id string) placement.Host {
	h := host(id)
	h.Down = true
	return h
}

func draining(id string) placement.Host {
	h := host(id)
	h.Drain = true
	return h
}

func virtual(t *testing.T, o fleet.Options, hosts string, test func(*testing.T, *rig)) {
	t.Helper()
	config := autopilot.DefaultConfig()
	config.ServerStabilizationTime = 2 * time.Second
	virtualWith(t, config, o, hosts, test)
}

func virtualWith(t *testing.T, config autopilot.Config, o fleet.Options, hosts string, test func(*testing.T, *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{
			System: minifleet.Start(t, config), t: t, options: o,
			controllers: map[raft.ServerID]*fleet.Controller{}, stops: map[raft.ServerID]func(){}, founders: map[string][]raft.Server{},
		}
		t.Cleanup(r.late.Wait)
		for _, id := range strings.Fields(hosts) {
			r.SetHost(host(id))
		}
		for _, n := range r.Control.Nodes() {
			r.runController(n.ID)
		}
		test(t, r)
	})
}

func (r *rig) runController(id raft.ServerID) {
	n := r.Control.Node(id)
	r.controllers[id], r.stops[id] = r.RunController(n.Raft, wire{r.Backend(n), r}, r.options)
}

// add adds shards with a client each.
func (r *rig) add(n int, tags map[string]string) {
	for range n {
		id := fmt.Sprint("s", len(r.shards))
		r.shards = append(r.shards, id)
		r.SetShard(id, tags)
		r.Write(500*time.Millisecond, id)
	}
}

func (r *rig) progress() (fleet.Progress, error) {
	return r.controllers[r.Control.Leader().ID].Progress()
}

func (r *rig) until(what string, met func() bool) {
	r.t.Helper()
	for end := time.Now().Add(5 * time.Minute); !met(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(end) {
			s, err := r.progress()
			for _, id := range r.shards {
				r.t.Logf("%s: %+v", id, r.Roster(id))
			}
			r.t.Fatalf("no %s: %+v, %v", what, s, err)
		}
	}
}

// wait returns the first Progress that meets a condition, of a pass that began after the call.
func (r *rig) wait(met func(fleet.Progress) bool) (s fleet.Progress) {
	r.t.Helper()
	time.Sleep(2500 * time.Millisecond)
	r.until("such Progress", func() bool {
		var err error
		s, err = r.progress()
		return err == nil && met(s)
	})
	return s
}

// held is the condition that the first shard has a Hold.
func held(rule fleet.Rule) func(fleet.Progress) bool {
	return func(s fleet.Progress) bool {
		return slices.ContainsFunc(s.Holds, func(h fleet.Hold) bool { return h.Shard == "s0" && h.Rule == rule })
	}
}

// settle waits until there is nothing left to do. The rosters, raft and the disks must then agree.
func (r *rig) settle() {
	r.t.Helper()
	r.wait(fleet.Progress.Settled)
	onDisk := map[string][]raft.ServerID{}
	for _, l := range r.Loads() {
		for shard, id := range l.Replicas {
			onDisk[shard] = append(onDisk[shard], id)
		}
	}
	for _, shard := range r.shards {
		var (
			want []raft.Server
			ids  []raft.ServerID
		)
		for _, replica := range r.Roster(shard).Replicas {
			s := raft.Server{Suffrage: raft.Nonvoter, ID: replica.ID, Address: replica.Address}
			if replica.Group == placement.GroupMember {
				s.Suffrage = raft.Voter
			}
			want, ids = append(want, s), append(ids, s.ID)
		}
		members, _ := r.Members(shard)
		assert.ElementsMatch(r.t, want, members, shard)
		assert.ElementsMatch(r.t, ids, onDisk[shard], shard)
	}
	assert.Positive(r.t, r.CheckWrites())
}

// groups returns the group of a shard's replica on each host.
func (r *rig) groups(shard string) map[string]string {
	groups := map[string]string{}
	for _, replica := range r.Roster(shard).Replicas {
		groups[replica.Host] = replica.Group
	}
	return groups
}

func (r *rig) load() map[string]int {
	load := map[string]int{}
	for _, l := range r.Loads() {
		load[l.Host] = len(l.Replicas)
	}
	return load
}

// throughout runs a check ten times a second until the test ends.
func (r *rig) throughout(check func()) {
	var running sync.WaitGroup
	running.Go(func() {
		for ; r.t.Context().Err() == nil && !r.t.Failed(); time.Sleep(100 * time.Millisecond) {
			check()
		}
	})
	r.t.Cleanup(running.Wait)
}

// keepQuorums fails the test if a majority of some shard's voters is ever not running.
func (r *rig) keepQuorums() {
	shards := slices.Clone(r.shards)
	r.throughout(func() {
		for _, shard := range shards {
			members, running := r.Members(shard)
			voters := slices.DeleteFunc(members, func(m raft.Server) bool { return m.Suffrage != raft.Voter })
			all := len(voters)
			up := slices.DeleteFunc(voters, func(m raft.Server) bool { return !running[m.ID] })
			assert.Greater(r.t, 2*len(up), all, "%s has lost its quorum", shard)
		}
	})
}

// since returns a function that gives the writes of some kinds, or of all, from now on.
func (r *rig) since(kinds ...string) func() []write {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := len(r.writes)
	return func() []write {
		r.mu.Lock()
		defer r.mu.Unlock()
		return slices.DeleteFunc(slices.Clone(r.writes[n:]), func(w write) bool { return len(kinds) > 0 && !slices.Contains(kinds, w.kind) })
	}
}

func (r *rig) inject(fault func(ctx context.Context, w write, deliver func() error) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fault = fault
}

func (r *rig) distortStates(distort func(*autopilot.State)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.distort = distort
}

func (r *rig) beforeStates(onAsk func(ctx context.Context, shard string) error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.onAsk = onAsk
}

var errInjected = errors.New("the disk is full")

// A wire is a Backend at the other end of an RPC.
type wire struct {
	fleet.Backend
	rig *rig
}

func sent[T fleet.Roster | fleet.Replica | autopilot.State | []fleet.Host | []fleet.Shard](t *testing.T, value T) (arrived T) {
	data, err := json.Marshal(value)
	assert.NoError(t, err)
	assert.NoError(t, json.Unmarshal(data, &arrived))
	return arrived
}

func (w wire) Hosts(ctx context.Context) ([]fleet.Host, error) {
	w.rig.reads.Add(1)
	hosts, err := w.Backend.Hosts(ctx)
	return sent(w.rig.t, hosts), err
}

func (w wire) Shards(ctx context.Context) ([]fleet.Shard, error) {
	w.rig.reads.Add(1)
	shards, err := w.Backend.Shards(ctx)
	return sent(w.rig.t, shards), err
}

func (w wire) State(ctx context.Context, shard string) (autopilot.State, error) {
	w.rig.reads.Add(1)
	w.rig.mu.Lock()
	distort, onAsk := w.rig.distort, w.rig.onAsk
	w.rig.mu.Unlock()
	if onAsk != nil {
		if err := onAsk(ctx, shard); err != nil {
			return autopilot.State{}, err
		}
	}
	s, err := w.Backend.State(ctx, shard)
	if distort != nil {
		distort(&s)
	}
	return sent(w.rig.t, s), err
}

func (w wire) send(ctx context.Context, kind string, f fleet.Fence, host string, deliver func() error) error {
	this := write{kind, f, host, time.Now()}
	w.rig.mu.Lock()
	w.rig.writes = append(w.rig.writes, this)
	fault := w.rig.fault
	w.rig.mu.Unlock()
	if fault == nil {
		return deliver()
	}
	return fault(ctx, this, deliver)
}

func (w wire) SetRoster(ctx context.Context, f fleet.Fence, r fleet.Roster) error {
	return w.send(ctx, "roster", f, "", func() error {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		return w.Backend.SetRoster(ctx, f, sent(w.rig.t, r))
	})
}

func (w wire) CreateReplica(ctx context.Context, f fleet.Fence, r fleet.Replica, founders []raft.Server) error {
	kind := "create"
	if len(founders) > 0 {
		kind = "bootstrap"
		w.rig.mu.Lock()
		if first, known := w.rig.founders[f.Shard]; known {
			assert.Equal(w.rig.t, first, founders, "%s is bootstrapped twice", f.Shard)
		}
		w.rig.founders[f.Shard] = founders
		w.rig.mu.Unlock()
	}
	return w.send(ctx, kind, f, r.Host, func() error { return w.Backend.CreateReplica(ctx, f, sent(w.rig.t, r), founders) })
}

func (w wire) DeleteReplica(ctx context.Context, f fleet.Fence, r fleet.Replica) error {
	members, _ := w.rig.Members(f.Shard)
	if _, marked := w.rig.marked.Load(f.Shard); !marked {
		assert.False(w.rig.t, slices.ContainsFunc(members, func(m raft.Server) bool { return m.ID == r.ID }), "%s is deleted while raft has it", r.ID)
	}
	return w.send(ctx, "delete", f, r.Host, func() error { return w.Backend.DeleteReplica(ctx, f, r) })
}

func (w wire) MoveLeader(ctx context.Context, f fleet.Fence, to fleet.Replica) error {
	return w.send(ctx, "leader", f, to.Host, func() error { return w.Backend.MoveLeader(ctx, f, to) })
}

func with(tags map[string]string, key, value string) map[string]string {
	tags = maps.Clone(tags)
	tags[key] = value
	return tags
}
