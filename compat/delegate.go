package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
)

// A serverList joins the application's KnownServers with raft's configuration, as they were at one moment.
type serverList struct {
	members []raft.Server // sorted by ID
	listed  map[raft.ServerID]bool
	// records has one for each of these servers. A stale member keeps its last, marked as left.
	records map[raft.ServerID]Server
	// supplied has those whose record came from the application, and so has the Ext that it expects.
	supplied map[raft.ServerID]bool
	// failed has the members that are listed so, or were when they were last listed.
	failed map[raft.ServerID]bool
}

// readList asks the application and raft.
func (a *Autopilot) readList() (*serverList, error) {
	if polled, ok := a.raft.(polledRaft); ok {
		if _, err := polled.term(); err != nil {
			return nil, err
		}
	}
	// In this order, a server that is listed and then added is not taken for stale.
	members, err := a.members()
	if err != nil {
		return nil, fmt.Errorf("reading raft's configuration: %w", err)
	}
	list := &serverList{
		members: slices.SortedFunc(slices.Values(members), func(x, y raft.Server) int { return cmp.Compare(x.ID, y.ID) }),
		listed:  map[raft.ServerID]bool{}, records: map[raft.ServerID]Server{}, supplied: map[raft.ServerID]bool{},
		failed: map[raft.ServerID]bool{},
	}
	known := a.app.KnownServers()

	last := cmp.Or(a.list.Load(), new(serverList))
	for _, m := range list.members {
		record, supplied := last.records[m.ID], last.supplied[m.ID]
		list.failed[m.ID] = last.failed[m.ID]
		if added, ok := a.recentAdds.of(m.ID); ok && !supplied {
			record, supplied = added.Server, true
		}
		record.ID, record.Address, record.NodeStatus, record.IsLeader = m.ID, m.Address, NodeLeft, false
		list.records[m.ID] = record
		if supplied {
			list.supplied[m.ID] = true
		}
	}
	for id, s := range known {
		if s != nil {
			record := s.clone()
			record.ID = id
			list.listed[id], list.records[id], list.supplied[id], list.failed[id] = true, record, true, s.NodeStatus == NodeFailed
		}
	}
	a.list.Store(list)
	return list, nil
}

// record returns a copy for the application or its Promoter to keep.
func (list *serverList) record(id raft.ServerID) *Server {
	record := list.records[id]
	record.ID, record.Meta = id, maps.Clone(record.Meta)
	return &record
}

func (s *Server) clone() Server {
	record := *s
	record.Meta = maps.Clone(s.Meta)
	return record
}

// readConfig asks the application, which may answer nil.
func (a *Autopilot) readConfig() *Config {
	config := a.app.AutopilotConfig()
	if config != nil {
		own := *config
		config = &own
	}
	a.config.Store(config)
	return config
}

var errNoConfig = errors.New("AutopilotConfig returned nil")

// A reading is what a sample and a State begin with. Nothing else in it counts if it has an error.
type reading struct {
	config *Config
	list   *serverList
	err    error
}

// read asks the application and raft.
func (a *Autopilot) read() reading {
	r := reading{config: a.readConfig(), err: errNoConfig}
	if r.config != nil {
		r.list, r.err = a.readList()
	}
	return r
}

// coreDelay is how long the core has to begin a reading. It begins none until the FSM has caught up.
const coreDelay = 50 * time.Millisecond

// readWithCore is read, but a leader's core makes the calls, so that one reading serves both.
// It cannot be the other way round: the reading before a step must be new, and looks like any other.
func (a *Autopilot) readWithCore(ctx context.Context) reading {
	if _, err := a.core.State(); err != nil {
		return a.read()
	}
	answer := make(chan reading, 1)
	a.awaited.Store(&answer)
	a.core.Refresh()
	for late := time.After(coreDelay); ; {
		select {
		case r, finished := <-answer:
			if !finished && ctx.Err() == nil { // the core has given up
				return a.read()
			}
			r.err = cmp.Or(r.err, ctx.Err())
			return r
		case <-late:
			untaken := a.awaited.CompareAndSwap(&answer, nil)
			if untaken {
				return a.read()
			}
		case <-ctx.Done():
			return reading{err: ctx.Err()}
		}
	}
}

// readForCore asks for the Config last, so that a slow list does not leave it old.
func (a *Autopilot) readForCore(ctx context.Context) reading {
	answer := a.awaited.Swap(nil)
	if answer != nil {
		defer close(*answer)
	}
	var r reading
	r.list, r.err = a.readList()
	if err := ctx.Err(); err != nil { // no callback may begin after Stop
		return reading{err: err}
	}
	r.config = a.readConfig()
	if r.config == nil {
		r.err = errNoConfig
	}
	if answer != nil {
		*answer <- r
	}
	return r
}

// A delegateAdapter is the application as the core's Delegate, and as its ConfigStore.
type delegateAdapter struct{ a *Autopilot }

func (a *Autopilot) delegate() delegateAdapter { return delegateAdapter{a} }

func (d delegateAdapter) Attach(local core.Local) error {
	d.a.local = local
	return nil
}

// ConfigStore shows the settings in force to operator.NewHandler. It refuses changes, since the
// application stores the Config.
func (a *Autopilot) ConfigStore() core.ConfigStore { return a.delegate() }

func (d delegateAdapter) Load(context.Context) (core.Config, uint64, error) {
	c, err := d.translate(d.a.readConfig())
	index := fnv.New32a() // small enough for JSON's numbers
	_, _ = fmt.Fprint(index, c)
	return c, uint64(index.Sum32()), err
}

func (delegateAdapter) CompareAndSet(context.Context, core.Config, uint64) (bool, error) {
	return false, errors.New("the application keeps the autopilot's settings; change them there")
}

// Config returns the one that KnownServers has read, which the core calls just before.
func (d delegateAdapter) Config(context.Context) (core.Config, error) {
	return d.translate(d.a.config.Load())
}

func (d delegateAdapter) translate(config *Config) (core.Config, error) {
	if config == nil {
		return core.Config{}, errNoConfig
	}
	status, _ := d.a.IsRunning()
	return core.Config{
		CleanupDeadServers:      config.CleanupDeadServers,
		MinQuorum:               config.minQuorum(),
		LastContactThreshold:    d.a.silenceLimit(config),
		MaxTrailingLogs:         config.MaxTrailingLogs,
		ServerStabilizationTime: max(0, config.ServerStabilizationTime),
		StaleGrace:              d.a.shortGrace(),
		DeadServerThreshold:     0, // the application has waited before it calls a server failed
		Paused:                  status != Running || !d.a.ReconciliationEnabled(),
	}, nil
}

func (c *Config) minQuorum() int { return int(min(max(c.MinQuorum, 1), math.MaxInt32)) }

// KnownServers gives each member the address that raft has, whatever the application lists, which
// may be that of another port or none. Only a call of AddServer puts a server at a new one.
func (d delegateAdapter) KnownServers(ctx context.Context) ([]core.Server, error) {
	r := d.a.readForCore(ctx)
	list := r.list
	if list == nil || len(list.listed) == 0 {
		return nil, r.err
	}
	addresses := make(map[raft.ServerID]raft.ServerAddress, len(list.records))
	for id := range list.listed {
		addresses[id] = list.records[id].Address
	}
	for _, m := range list.members {
		if list.listed[m.ID] {
			addresses[m.ID] = m.Address
		}
	}

	replicas := d.readReplicas(r.config, list)
	servers := make([]core.Server, 0, len(list.records))
	for id, address := range addresses {
		if record := list.records[id]; address != "" {
			servers = append(servers, core.Server{
				ID: id, Address: address, Status: statusOf(record.NodeStatus), Version: record.Version, Tags: record.Meta, ReadReplica: replicas[id],
			})
		}
	}
	return servers, nil
}

// readReplicas returns the non-voters that the Promoter has no vote in mind for, which the core calls read
// replicas. One that it asks to promote, or will by the next reading, is not among them, whatever its type.
func (d delegateAdapter) readReplicas(config *Config, list *serverList) map[raft.ServerID]bool {
	a := d.a
	if config == nil || !slices.ContainsFunc(list.members, func(m raft.Server) bool { return m.Suffrage != raft.Voter }) {
		return nil
	}
	s, replicas := a.stateOf(config, list, a.sampler.sample.Load()), map[raft.ServerID]bool{}
	a.promoting.Lock()
	defer a.promoting.Unlock()
	for id, srv := range s.Servers {
		replicas[id] = !srv.HasVotingRights() && !a.promoter.IsPotentialVoter(cmp.Or(srv.Server.NodeType, NodeVoter))
		srv.Health.StableSince = srv.Health.StableSince.Add(-a.updateInterval)
	}
	for _, id := range a.promoter.CalculatePromotionsAndDemotions(config, s).Promotions {
		delete(replicas, id)
	}
	return replicas
}

func (d delegateAdapter) RemoveFailedServer(_ context.Context, s core.Server) error {
	d.a.app.RemoveFailedServer(d.a.list.Load().record(s.ID))
	return nil
}

func statusOf(s NodeStatus) core.Status {
	switch s {
	case NodeAlive:
		return core.StatusAlive
	case NodeFailed:
		return core.StatusFailed
	case NodeLeft:
		return core.StatusLeft
	default:
		return core.StatusUnknown
	}
}
