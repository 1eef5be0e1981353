package scenario_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A stage is a live cluster on which a supposed change can be made in earnest.
type stage struct {
	*cluster.Cluster
	t *testing.T

	declared  bool          // the Delegate has no failure detector
	detection time.Duration // how long that takes otherwise
	editing   sync.RWMutex  // so that the Delegate shows a change whole
}

// A stagedList is the Delegate of a stage.
type stagedList struct {
	*cluster.List
	stage *stage
}

func (l stagedList) Declared() bool { return l.stage.declared }

func (l stagedList) Config(ctx context.Context) (autopilot.Config, error) {
	l.stage.editing.RLock()
	defer l.stage.editing.RUnlock()
	return l.List.Config(ctx)
}

func (l stagedList) KnownServers(ctx context.Context) ([]autopilot.Server, error) {
	l.stage.editing.RLock()
	defer l.stage.editing.RUnlock()
	return l.List.KnownServers(ctx)
}

func (st *stage) start(servers []autopilot.Server, config func(*autopilot.Config)) {
	st.Cluster = cluster.Start(st.t, cluster.Options{
		Servers: servers, Config: config,
		Delegate: func(_ *cluster.Node, l *cluster.List) autopilot.Delegate { return stagedList{l, st} },
	})
	st.Wait(time.Minute, allStable)
}

// stop kills servers, and has the failure detector find them in its own time.
func (st *stage) stop(ids ...raft.ServerID) {
	st.Kill(ids...)
	if st.declared {
		return
	}
	time.AfterFunc(st.detection, func() {
		for _, id := range ids {
			st.List.Edit(id, func(s *autopilot.Server) {
				if s.Status == autopilot.StatusAlive {
					s.Status = autopilot.StatusFailed
				}
			})
		}
	})
}

// enact makes the change that was supposed, and resumes the autopilot.
func (st *stage) enact(w autopilot.WhatIf) {
	st.editing.Lock()
	defer st.editing.Unlock()
	st.stop(w.Stop...)
	for _, s := range w.Add {
		st.Add(s)
	}
	st.List.Configure(func(c *autopilot.Config) {
		if w.Config != nil {
			*c = *w.Config
		}
		c.Paused = false
	})
}

// A playwright draws a random cluster, its recent past and a change to suppose.
type playwright struct {
	*stage
	rand *rand.Rand

	zones   []string
	status  autopilot.Status // of a server that is up
	version string
	names   []int
}

func (p *playwright) chance(percent int) bool { return p.rand.IntN(100) < percent }

func oneOf[T any](p *playwright, choices ...T) T { return choices[p.rand.IntN(len(choices))] }

// newServer draws its ID too, so that the order of IDs says nothing about that of joining.
func (p *playwright) newServer(n int) autopilot.Server {
	s := autopilot.Server{ID: raft.ServerID(fmt.Sprintf("s%02d", p.names[0])), Status: p.status, Version: p.version}
	p.names = p.names[1:]
	if len(p.zones) > 0 {
		s.Tags = map[string]string{"zone": p.zones[n%len(p.zones)]}
	}
	if p.chance(10) {
		s.LeaderPriority = 1 + p.rand.IntN(2)
	}
	return s
}

func (p *playwright) newcomer() autopilot.Server {
	s := p.newServer(p.rand.IntN(12))
	s.ReadReplica = p.chance(20)
	return s
}

// setUp starts a cluster and lets it settle.
func (p *playwright) setUp() {
	p.names, p.version = p.rand.Perm(99), "1.0.0"
	p.zones = oneOf(p, nil, nil, []string{"a", "b", "c"}, []string{"a", "b", "c"}, []string{"a", "b"}, []string{"a", "b", "c", "d"})
	p.status = oneOf(p, autopilot.StatusAlive, autopilot.StatusAlive, autopilot.StatusUnknown)
	p.declared, p.detection = p.chance(15), oneOf(p, time.Second, 2*time.Second, 4*time.Second)
	voters := make([]autopilot.Server, oneOf(p, 3, 3, 4, 5, 5, 6))
	for i := range voters {
		voters[i] = p.newServer(i)
	}
	p.start(voters, func(c *autopilot.Config) {
		if len(p.zones) > 0 {
			c.ZoneTag = "zone"
		}
		c.TargetVoters, c.UpgradeMigration = oneOf(p, 0, 0, 3, 5), p.chance(70)
		c.MinQuorum, c.CleanupDeadServers = oneOf(p, 3, 3, 3, 2), p.chance(92)
		c.ServerStabilizationTime, c.StaleGrace, c.DeadServerThreshold = oneOf(p, 10*time.Second, 6*time.Second), 17*time.Second, 29*time.Second
	})
	for range p.rand.IntN(3) {
		p.Add(p.newcomer())
	}
	time.Sleep(13 * time.Second)
}

func (p *playwright) anyUp() raft.ServerID {
	return oneOf(p, slices.DeleteFunc(p.Nodes(), func(n *cluster.Node) bool { return !n.Up() })...).ID
}

// spare returns a server without which the cluster keeps its quorum, if it draws one. It is a member, as no
// leader can tell that another is down.
func (p *playwright) spare() (raft.ServerID, bool) {
	s, id := p.State(), p.anyUp()
	return id, server(s, id).Suffrage == autopilot.NonVoter || s.FailureTolerance > 0 && voting(server(s, id))
}

// disturb does one thing to the cluster, and returns when the leader and the Delegate have seen it. No
// forecast can know what they do not.
func (p *playwright) disturb() {
	id, spare := p.spare()
	wait := oneOf(p, 1300*time.Millisecond, 2700*time.Millisecond, 7100*time.Millisecond)
	switch kind := p.rand.IntN(10); {
	case kind == 0:
		p.Add(p.newcomer())
	case kind == 1 && p.version == "1.0.0":
		p.version = "2.0.0"
		for i := range oneOf(p, 2, 3, 3, 3, 5) {
			p.Add(p.newServer(i))
			time.Sleep(oneOf(p, 0, 900*time.Millisecond))
		}
	case kind == 2:
		p.List.Edit(id, func(s *autopilot.Server) { s.Drain = true })
	case kind == 3:
		p.List.Edit(id, func(s *autopilot.Server) { s.LeaderPriority = 3 })
	case kind == 4:
		p.List.Drop(id)
	case kind == 5:
		p.List.SetStatus(oneOf(p, autopilot.StatusFailed, autopilot.StatusLeft), id)
	case kind == 6 && spare:
		p.List.Drop(id)
		p.Kill(id)
	case kind == 7 && spare:
		p.stop(id)
		wait += p.detection
	case kind == 8:
		// It may be refused, which is as good a cluster to forecast.
		_, _ = p.Leader().Autopilot.Reserve(p.t.Context(), p.List, id, oneOf(p, 8400*time.Millisecond, 21*time.Second), "")
	default:
		p.List.Configure(p.reconfigure)
	}
	time.Sleep(wait)
	p.State()
}

func (p *playwright) reconfigure(c *autopilot.Config) {
	switch p.rand.IntN(6) {
	case 0:
		c.TargetVoters = oneOf(p, 0, 3, 5)
	case 1:
		c.UpgradeMigration = !c.UpgradeMigration
	case 2:
		c.MinQuorum = oneOf(p, 1, 2, 3)
	case 3:
		c.Retired = append(slices.Clone(c.Retired), p.anyUp())
	default:
		c.Drained = append(slices.Clone(c.Drained), p.anyUp())
	}
}

// suppose draws a change, which may be none.
func (p *playwright) suppose(s autopilot.State) (w autopilot.WhatIf) {
	switch p.rand.IntN(8) {
	case 0, 1:
		w.Stop = []raft.ServerID{p.anyUp()}
	case 2:
		w.Stop = []raft.ServerID{s.Leader}
	case 3:
		w.Stop = []raft.ServerID{p.anyUp(), p.anyUp()}
	case 4:
		zone := oneOf(p, s.Servers...).Zone
		for _, srv := range s.Servers {
			if zone != "" && srv.Zone == zone {
				w.Stop = append(w.Stop, srv.ID)
			}
		}
	}
	w.Stop = slices.DeleteFunc(w.Stop, func(id raft.ServerID) bool { return server(s, id).ID == "" })
	if slices.ContainsFunc(w.Stop, func(id raft.ServerID) bool { return server(s, id).Suffrage == autopilot.NonMember }) {
		p.detection = s.Config.LastContactThreshold // as the forecast assumes: whether a new leader adds it depends on that
	}
	switch p.rand.IntN(6) {
	case 0, 1:
		for range 1 + p.rand.IntN(2) {
			w.Add = append(w.Add, p.newcomer())
		}
	case 2:
		p.version = "3.0.0"
		for i := range 3 {
			w.Add = append(w.Add, p.newServer(i))
		}
	}
	if p.chance(30) {
		w.Config = &s.Config
		p.reconfigure(w.Config)
	}
	return w
}
