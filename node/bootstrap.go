package node

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/signal"
)

// A standing is what a server tells another that wants to bootstrap, or to write node's first entry.
type standing struct {
	ID       raft.ServerID   `json:"id"`
	HasState bool            `json:"has_state"`
	Sees     []raft.ServerID `json:"sees"` // only while it has no state

	// Format is the latest that it reads of node's entries. The last release's kv sends only the fields above.
	Format      int                `json:"format,omitempty"`
	Address     raft.ServerAddress `json:"address,omitempty"`
	Port        string             `json:"port,omitempty"`    // its Options.Address
	Cluster     string             `json:"cluster,omitempty"` // its identity, if it knows of a leader
	Expect      int                `json:"expect,omitempty"`
	ReadReplica bool               `json:"read_replica,omitempty"`
}

func (n *Node) standing(ctx context.Context) (s standing, err error) {
	s = standing{ID: n.self.ID, Format: format, Address: n.self.Address, Port: n.port.address, Expect: n.options.Expect, ReadReplica: n.self.ReadReplica}
	if _, leader := n.raft.LeaderWithID(); leader != "" {
		s.Cluster = n.monitor.Standing().Identity
	}
	n.bootstrapping.Lock()
	defer n.bootstrapping.Unlock()
	s.HasState, err = n.folder.HasState()
	s.HasState = s.HasState || n.recovery != nil // it is to join the server that was kept, which may be down
	if err == nil && !s.HasState {
		sight, _ := n.inSight(ctx) // none until it has met the others
		s.Sees = idsOf(sight)
	}
	return s, err
}

func (n *Node) serveStanding(w http.ResponseWriter, r *http.Request) {
	s, err := n.standing(r.Context())
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(s) // the other server asks again
}

func (n *Node) standingOf(ctx context.Context, id raft.ServerID) (standing, error) {
	if id == n.self.ID {
		return n.standing(ctx)
	}
	base, err := n.members.urlOf(id)
	if err != nil {
		return standing{}, err
	}
	return n.ask(ctx, base, id)
}

// ask returns the standing of the server at a URL, which must have this ID unless that is empty.
func (n *Node) ask(ctx context.Context, base string, id raft.ServerID) (s standing, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, base+"/standing", nil)
	if err != nil {
		return s, err
	}
	resp, err := n.peers.RoundTrip(req)
	if err == nil {
		defer resp.Body.Close()
		err = json.NewDecoder(io.LimitReader(resp.Body, 1<<20)).Decode(&s)
	}
	switch {
	case err != nil:
		return s, fmt.Errorf("asking %s for its state: %w", req.URL.Host, err)
	case s.ID == "" || id != "" && s.ID != id:
		return s, fmt.Errorf("the server at %s is %q, not %q", req.URL.Host, s.ID, id)
	}
	return s, nil
}

var errHasState = errors.New("a cluster exists already")

// bootstrap starts a new cluster, unless some server is part of one.
func (n *Node) bootstrap(ctx context.Context) {
	// If this is a wiped member of a live cluster, its leader is heard within the first wait.
	timeout := n.options.Raft.HeartbeatTimeout
	for wait, logged := 2*timeout, ""; signal.Sleep(ctx, wait); wait = timeout / 4 {
		switch err := n.tryBootstrap(ctx); {
		case err == nil:
			n.log.Info("bootstrapped a new cluster", "servers", fmt.Sprint(n.pilot.Members()))
			return
		case errors.Is(err, errHasState), errors.Is(err, raft.ErrCantBootstrap):
			n.log.Info("not bootstrapping", "reason", err)
			return
		case err.Error() != logged && ctx.Err() == nil:
			logged = err.Error()
			n.log.Info("waiting to bootstrap", "reason", err)
		}
	}
}

// tryBootstrap goes ahead only if every server in sight has no state and sees the same servers. Of those, only the
// one with the lowest ID bootstraps, so no two first configurations can differ.
func (n *Node) tryBootstrap(ctx context.Context) error {
	if used, err := n.folder.HasState(); err != nil {
		return err
	} else if used {
		return fmt.Errorf("%w: this server has state", errHasState)
	}
	sight, others, err := n.askAllInSight(ctx)
	if err != nil {
		return err
	}
	voters, err := n.firstVoters(sight, others)
	if err != nil {
		return err
	}

	// A newcomer that asks for this server's standing is either seen here, or finds state.
	n.bootstrapping.Lock()
	defer n.bootstrapping.Unlock()
	if now, _ := n.inSight(ctx); !slices.Equal(idsOf(now), idsOf(sight)) {
		return errors.New("the servers in sight have changed")
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second) // gossip has met them, unless one has just gone
	defer cancel()
	if g := n.members.gossip; g != nil {
		return g.Bootstrap(ctx, n.raft, voters...)
	}
	if err := n.raft.BootstrapCluster(raft.Configuration{Servers: voters}).Error(); err != nil || n.options.Cluster != "" {
		return err
	}
	return n.monitor.SetIdentity(metadata.RandomName())
}

// inSight returns the servers that have a say in a bootstrap, this one included, sorted by ID.
func (n *Node) inSight(ctx context.Context) ([]autopilot.Server, error) {
	if n.members.joiner != nil {
		if met := n.met.Load(); met != nil {
			return *met, nil
		}
		return nil, nil
	}
	servers, err := n.members.list.KnownServers(ctx)
	// A list of the application's may know of servers that are down and have state, so all of those must answer.
	servers = slices.DeleteFunc(slices.Clone(servers), func(s autopilot.Server) bool {
		return s.Status == autopilot.StatusLeft || n.members.gossip != nil && s.Status != autopilot.StatusAlive
	})
	slices.SortFunc(servers, func(a, b autopilot.Server) int { return cmp.Compare(a.ID, b.ID) })
	return slices.CompactFunc(servers, func(a, b autopilot.Server) bool { return a.ID == b.ID }), err
}

// askAllInSight returns an error unless all answer that they have no state.
func (n *Node) askAllInSight(ctx context.Context) (sight []autopilot.Server, others map[raft.ServerID]standing, err error) {
	o, others := &n.options, map[raft.ServerID]standing{}
	var firstErr error
	ask := func(address string, id raft.ServerID) {
		switch s, err := n.ask(ctx, "http://"+address, id); {
		case err != nil:
			firstErr = cmp.Or(firstErr, err)
		case s.HasState:
			firstErr = fmt.Errorf("%w: %q has state", errHasState, s.ID)
		case s.ID != n.self.ID:
			others[s.ID] = s
		}
	}
	if n.members.joiner != nil {
		for _, address := range o.Join {
			ask(address, "")
		}
		sight = []autopilot.Server{n.self}
		for _, s := range others {
			sight = append(sight, autopilot.Server{ID: s.ID, Address: s.Address, ReadReplica: s.ReadReplica})
		}
		slices.SortFunc(sight, func(a, b autopilot.Server) int { return cmp.Compare(a.ID, b.ID) })
		n.met.Store(&sight)
		return sight, others, firstErr
	}
	sight, err = n.inSight(ctx)
	isOther := func(address string) bool {
		return address != n.GossipAddress() && address != cmp.Or(o.GossipAddress, o.Address)
	}
	if err != nil && n.members.gossip != nil && !slices.ContainsFunc(o.Join, isOther) && o.Expect == 1 { // it has nobody to meet
		return nil, nil, nil
	}
	for _, s := range sight {
		if s.ID != n.self.ID {
			ask(n.members.addressOf(s), s.ID)
		}
	}
	return sight, others, cmp.Or(err, firstErr)
}

func (n *Node) firstVoters(sight []autopilot.Server, others map[raft.ServerID]standing) (voters []raft.Server, err error) {
	expect := n.options.Expect
	if len(sight) == 0 && n.members.gossip != nil && !n.self.ReadReplica {
		return []raft.Server{{ID: n.self.ID, Address: n.self.Address}}, nil
	}
	for _, s := range sight {
		other, asked := others[s.ID]
		if !asked {
			other = standing{Expect: expect, Sees: idsOf(sight)}
		}
		switch {
		case other.Expect != 0 && other.Expect != expect:
			return nil, fmt.Errorf("%q expects %d servers, and this server %d", s.ID, other.Expect, expect)
		case !slices.Equal(other.Sees, idsOf(sight)) && (other.Expect != 0 || n.members.joiner == nil): // else it asks nobody
			return nil, fmt.Errorf("%q does not see the same servers yet", s.ID)
		case other.Expect != 0 && !s.ReadReplica:
			voters = append(voters, raft.Server{ID: s.ID, Address: s.Address})
		}
	}
	switch {
	case len(voters) < expect:
		return nil, fmt.Errorf("%d of %d servers have met", len(voters), expect)
	case voters[0].ID != n.self.ID:
		return nil, fmt.Errorf("that is up to %q", voters[0].ID)
	}
	return voters[:expect], nil
}

func idsOf(servers []autopilot.Server) (ids []raft.ServerID) {
	for _, s := range servers {
		ids = append(ids, s.ID)
	}
	return ids
}
