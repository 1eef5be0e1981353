package main

import (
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
)

// A standing is what a server tells a peer that wants to bootstrap.
type standing struct {
	ID       raft.ServerID   `json:"id"`
	HasState bool            `json:"has_state"`
	Sees     []raft.ServerID `json:"sees"`
}

var errHasState = errors.New("a cluster exists already")

// bootstrap starts a new cluster if the flags ask for that, and nobody is part of one.
func (s *server) bootstrap(ctx context.Context, f *flags) {
	if f.BootstrapExpect == 0 {
		return
	}
	// If this is a wiped member of a live cluster, its leader is heard within this time.
	wait, last := 2*time.Second, ""
	for ; sleep(ctx, wait); wait = 250 * time.Millisecond {
		switch err := s.tryBootstrap(ctx, f); {
		case err == nil:
			s.log.Info("bootstrapped a new cluster", "servers", s.members())
			return
		case errors.Is(err, errHasState), errors.Is(err, raft.ErrCantBootstrap):
			s.log.Info("not bootstrapping", "reason", err)
			return
		case err.Error() != last:
			last = err.Error()
			s.log.Info("waiting to bootstrap", "reason", err)
		}
	}
}

// tryBootstrap goes ahead only if every server in sight has no state and sees the same servers.
// Of those, only the one with the lowest ID bootstraps, so no two configurations can differ.
func (s *server) tryBootstrap(ctx context.Context, f *flags) error {
	if used, err := s.data.hasState(); err != nil {
		return err
	} else if used {
		return fmt.Errorf("%w: this server has state", errHasState)
	}
	peers, err := s.alive(ctx)
	if err != nil && (len(f.Join) > 0 || f.BootstrapExpect > 1) {
		return err
	}
	for _, p := range peers {
		if p.ID != s.id {
			if err := s.agrees(ctx, p.ID, idsOf(peers)); err != nil {
				return err
			}
		}
	}
	voters, err := s.firstVoters(f, peers)
	if err != nil {
		return err
	}

	// A newcomer that asks for this server's standing is either seen here, or finds state.
	s.bootstrapping.Lock()
	defer s.bootstrapping.Unlock()
	if now, _ := s.alive(ctx); !slices.Equal(idsOf(now), idsOf(peers)) {
		return errors.New("the servers in sight have changed")
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second) // it has met them, unless one has just gone
	defer cancel()
	return s.gossip.Bootstrap(ctx, s.raft, voters...)
}

func (s *server) firstVoters(f *flags, peers []autopilot.Server) (voters []raft.Server, err error) {
	if len(peers) == 0 && !f.ReadReplica {
		self, _ := s.gossip.Server(s.id)
		return []raft.Server{{ID: s.id, Address: self.Address}}, nil
	}
	for _, p := range peers {
		switch expect := p.Tags[tagExpect]; {
		case expect != "" && expect != fmt.Sprint(f.BootstrapExpect):
			return nil, fmt.Errorf("%q has --bootstrap-expect %s, and this server has %d", p.ID, expect, f.BootstrapExpect)
		case expect != "" && !p.ReadReplica:
			voters = append(voters, raft.Server{ID: p.ID, Address: p.Address})
		}
	}
	switch {
	case len(voters) < f.BootstrapExpect:
		return nil, fmt.Errorf("%d of %d servers have met", len(voters), f.BootstrapExpect)
	case voters[0].ID != s.id:
		return nil, fmt.Errorf("that is up to %q", voters[0].ID)
	}
	return voters[:f.BootstrapExpect], nil
}

// agrees returns an error unless a peer has no state and sees the same servers.
func (s *server) agrees(ctx context.Context, id raft.ServerID, sees []raft.ServerID) error {
	url, err := s.urlOf(id)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url+"/standing", nil)
	if err != nil {
		return err
	}
	resp, err := s.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	var peer standing
	switch err := json.NewDecoder(io.LimitReader(resp.Body, maxValue)).Decode(&peer); {
	case err != nil:
		return fmt.Errorf("asking %q for its state: %w", id, err)
	case peer.HasState:
		return fmt.Errorf("%w: %q has state", errHasState, peer.ID)
	case peer.ID != id || !slices.Equal(peer.Sees, sees):
		return fmt.Errorf("%q does not see the same servers yet", id)
	}
	return nil
}

func (s *server) serveStanding(w http.ResponseWriter, r *http.Request) {
	s.bootstrapping.Lock()
	used, err := s.data.hasState()
	peers, _ := s.alive(r.Context()) // none until gossip has synced
	s.bootstrapping.Unlock()
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(standing{ID: s.id, HasState: used, Sees: idsOf(peers)}) // the peer asks again
}

// alive returns the servers that are alive in the gossip, this one included, sorted by ID.
func (s *server) alive(ctx context.Context) ([]autopilot.Server, error) {
	servers, err := s.gossip.KnownServers(ctx)
	servers = slices.DeleteFunc(servers, func(p autopilot.Server) bool { return p.Status != autopilot.StatusAlive })
	return slices.CompactFunc(servers, func(a, b autopilot.Server) bool { return a.ID == b.ID }), err
}

func idsOf(servers []autopilot.Server) (ids []raft.ServerID) {
	for _, s := range servers {
		ids = append(ids, s.ID)
	}
	return ids
}
