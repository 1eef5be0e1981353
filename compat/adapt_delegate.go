package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math"
	"slices"

	"github.com/hashicorp/raft"

	core "github.com/autopilot/autopilot"
)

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
	c := r.list
	if c == nil || len(c.listed) == 0 {
		return nil, r.err
	}
	addresses := make(map[raft.ServerID]raft.ServerAddress, len(c.records))
	for id := range c.listed {
		addresses[id] = c.records[id].Address
	}
	for _, m := range c.members {
		if c.listed[m.ID] {
			addresses[m.ID] = m.Address
		}
	}

	barred := d.barred(r.config, c)
	servers := make([]core.Server, 0, len(c.records))
	for id, address := range addresses {
		if record := c.records[id]; address != "" {
			servers = append(servers, core.Server{
				ID: id, Address: address, Status: statusOf(record.NodeStatus), Version: record.Version, Tags: record.Meta, ReadReplica: barred[id],
			})
		}
	}
	return servers, nil
}

// barred returns the non-voters that the Promoter has no vote in mind for, which the core calls read
// replicas. One that it asks to promote, or will by the next reading, is not among them, whatever its type.
func (d delegateAdapter) barred(config *Config, c *census) map[raft.ServerID]bool {
	a := d.a
	if config == nil || !slices.ContainsFunc(c.members, func(m raft.Server) bool { return m.Suffrage != raft.Voter }) {
		return nil
	}
	s, barred := a.stateOf(config, c, a.surveyor.sample.Load()), map[raft.ServerID]bool{}
	a.promoting.Lock()
	defer a.promoting.Unlock()
	for id, srv := range s.Servers {
		barred[id] = !srv.HasVotingRights() && !a.promoter.IsPotentialVoter(cmp.Or(srv.Server.NodeType, NodeVoter))
		srv.Health.StableSince = srv.Health.StableSince.Add(-a.updateInterval)
	}
	for _, id := range a.promoter.CalculatePromotionsAndDemotions(config, s).Promotions {
		delete(barred, id)
	}
	return barred
}

func (d delegateAdapter) RemoveFailedServer(_ context.Context, s core.Server) error {
	d.a.app.RemoveFailedServer(d.a.census.Load().record(s.ID))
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
