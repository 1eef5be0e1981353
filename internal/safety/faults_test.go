package safety_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/racy"
	"github.com/autopilot/autopilot/testing/cluster"
)

func (s *simulation) ids() []raft.ServerID { return slices.Sorted(maps.Keys(s.truth)) }

func (s *simulation) newServer() autopilot.Server {
	s.named++
	return autopilot.Server{
		ID: raft.ServerID(rune('a' + s.named - 1)), Status: pick(s, autopilot.StatusAlive, autopilot.StatusUnknown),
		Tags: map[string]string{"zone": fmt.Sprint(s.named % 3)}, Version: pick(s, "1", "2"), LeaderPriority: pick(s, 0, 0, 0, 1),
	}
}

func (s *simulation) add(at raft.ServerAddress) raft.ServerID {
	srv := s.newServer()
	srv.Address = at
	srv.Address = s.c.Add(srv).Address
	s.truth[srv.ID] = srv
	return srv.ID
}

func (s *simulation) relist(id raft.ServerID) { s.c.List.Set(s.truth[id]) }

func (s *simulation) drawTopology(c *autopilot.Config) {
	c.MinQuorum, c.TargetVoters = pick(s, 3, 3, 2, 1), pick(s, 0, 3, 3, 5)
	c.ZoneTag, c.UpgradeMigration = pick(s, "", "zone"), pick(s, false, true)
}

// fault injects one fault, or mends some. A third of them aim at the leader.
func (s *simulation) fault() {
	id, other := pick(s, s.ids()...), pick(s, s.ids()...)
	leader := s.leader()
	if aim := s.random.IntN(3) == 0; aim && leader != nil {
		id = leader.ID
	}
	kind := pick(s, "kill", "kill", "restart", "restart all", "restart all", "partition", "cut", "slow", "heal", "heal", "heal",
		"join", "wipe", "move", "reuse", "exchange", "configure", "distort", "distort", "tell the truth", "tell the truth")
	detail := string(id)
	switch kind {
	case "kill":
		s.c.Kill(id)
		if pick(s, true, false) {
			s.c.List.SetStatus(autopilot.StatusFailed, id)
		}
	case "restart":
		s.restart(id)
	case "restart all":
		detail = "that are down"
		for _, id := range s.ids() {
			if !s.c.Node(id).Up() {
				s.restart(id)
			}
		}
	case "partition":
		side := slices.Compact([]raft.ServerID{id, pick(s, id, other)})
		s.c.Partition(side...)
		detail = fmt.Sprint(side)
	case "cut":
		s.c.Cut(id, other)
		detail += " to " + string(other)
	case "slow":
		delay := pick(s, 20*time.Millisecond, 100*time.Millisecond, 300*time.Millisecond)
		s.c.Slow(id, delay)
		detail += " by " + delay.String()
	case "heal":
		s.c.Heal()
		detail = ""
	case "join":
		if len(s.truth) >= 7 {
			return
		}
		detail = string(s.add(""))
	case "wipe", "move", "reuse", "exchange":
		if detail = s.displace(kind, leader, id, other); detail == "" {
			return
		}
	case "configure":
		s.c.List.Configure(func(c *autopilot.Config) {
			s.drawTopology(c)
			c.Paused, c.CleanupDeadServers = pick(s, false, false, false, true), pick(s, true, true, true, false)
			c.Drained = pick(s, nil, []raft.ServerID{id})
			detail = fmt.Sprintf("%+v", *c)
		})
	case "distort":
		detail = s.drawDistortion(id, other)
	case "tell the truth":
		s.distort(nil)
		detail = ""
	}
	s.log("%s %s", kind, detail)
	s.totals.add("fault: "+kind, 1)
	s.watchQuorum()
}

func (s *simulation) restart(id raft.ServerID) {
	s.c.Kill(id)
	s.watchQuorum()
	s.c.Restart(id)
	s.relist(id)
}

// displace takes a server's disk, address or ID for good. Raft cannot survive that for a majority,
// nor a voter's wiped disk, so the fault is skipped where it would come to that.
func (s *simulation) displace(kind string, leader *cluster.Node, id, other raft.ServerID) string {
	if racy.Detector && (kind == "move" || kind == "exchange") {
		return ""
	}
	if leader == nil || leader.Raft.Barrier(time.Second).Error() != nil || s.named >= 20 {
		return ""
	}
	victims := []raft.ServerID{id}
	if kind == "exchange" {
		victims = append(victims, other)
	}
	voters, intact := 0, 0
	for _, m := range leader.Raft.GetConfiguration().Configuration().Servers {
		if m.Suffrage == raft.Voter {
			voters++
			if s.truth[m.ID].Address == m.Address && !slices.Contains(victims, m.ID) {
				intact++
			}
		}
	}
	// A server with an old configuration could still be elected by the vote of one that was wiped.
	votes := slices.ContainsFunc(s.c.Nodes(), func(n *cluster.Node) bool {
		return slices.Contains(voterIDs(n.Raft.GetConfiguration().Configuration().Servers), id)
	})
	if 2*intact <= voters || kind == "wipe" && votes || kind == "exchange" && id == other {
		return ""
	}

	at := s.truth[id].Address
	s.c.Kill(victims...)
	s.watchQuorum()
	switch kind {
	case "wipe":
		s.c.Wipe(id)
		s.relist(id)
	case "move":
		s.moveTo(id, "")
	case "exchange":
		s.moveTo(id, s.truth[other].Address)
		s.moveTo(other, at)
	case "reuse":
		delete(s.truth, id)
		s.c.List.Drop(id)
		return fmt.Sprintf("the address of %s for %s", id, s.add(at))
	}
	return fmt.Sprint(victims)
}

func (s *simulation) moveTo(id raft.ServerID, at raft.ServerAddress) {
	srv := s.truth[id]
	srv.Address = s.c.Move(id, at).Address
	s.truth[id] = srv
	s.relist(id)
}

// A distortion stands between the truth and the Delegate's answer.
type distortion func(context.Context, []autopilot.Server) ([]autopilot.Server, error)

func (s *simulation) distort(d distortion) {
	s.mu.Lock()
	s.distortion = d
	s.mu.Unlock()
	s.c.List.Drop() // signals a change
}

func (s *simulation) drawDistortion(id, other raft.ServerID) string {
	editing := func(edit func(*autopilot.Server)) distortion {
		return func(_ context.Context, list []autopilot.Server) ([]autopilot.Server, error) {
			for i := range list {
				if list[i].ID == id || list[i].ID == other {
					edit(&list[i])
				}
			}
			return list, nil
		}
	}
	keeping := func(keep bool) distortion {
		return func(_ context.Context, list []autopilot.Server) ([]autopilot.Server, error) {
			return slices.DeleteFunc(list, func(srv autopilot.Server) bool { return (srv.ID == id || srv.ID == other) != keep }), nil
		}
	}
	past, _ := s.c.List.KnownServers(context.Background())
	distortions := map[string]distortion{
		"stays as it is now": func(context.Context, []autopilot.Server) ([]autopilot.Server, error) { return past, nil },
		"is slow": func(ctx context.Context, list []autopilot.Server) ([]autopilot.Server, error) {
			select {
			case <-time.After(700 * time.Millisecond):
			case <-ctx.Done():
			}
			return list, nil
		},
		"fails":            func(context.Context, []autopilot.Server) ([]autopilot.Server, error) { return nil, errors.New("down") },
		"lacks":            keeping(false),
		"has only":         keeping(true),
		"says failed of":   editing(func(srv *autopilot.Server) { srv.Status = autopilot.StatusFailed }),
		"says left of":     editing(func(srv *autopilot.Server) { srv.Status = autopilot.StatusLeft }),
		"has misaddressed": editing(func(srv *autopilot.Server) { srv.Address += "-wrong" }),
	}
	if racy.Detector {
		delete(distortions, "has misaddressed")
	}
	name := pick(s, slices.Sorted(maps.Keys(distortions))...)
	s.distort(distortions[name])
	return fmt.Sprintf("the list %s [%s %s]", name, id, other)
}

// unreliable is a Delegate that distorts the List, and notes what it told its autopilot.
type unreliable struct {
	*cluster.List
	simulation *simulation
	knowledge  *knowledge
}

func (u unreliable) KnownServers(ctx context.Context) ([]autopilot.Server, error) {
	u.simulation.mu.Lock()
	distort := u.simulation.distortion
	u.simulation.mu.Unlock()
	list, err := u.List.KnownServers(ctx)
	if distort != nil {
		list, err = distort(ctx, list)
	}
	u.knowledge.told(list)
	return list, err
}
