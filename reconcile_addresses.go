package autopilot

import (
	"fmt"

	"github.com/hashicorp/raft"
)

// addAndReaddress brings raft's members and their addresses in line with the list. Members get their
// addresses before newcomers do, as they may hold votes.
func (p *planner) addAndReaddress() {
	var gone, moved, joining []*ServerState
	for i := range p.state.Servers {
		switch srv := &p.state.Servers[i]; {
		case srv.Superseded:
			gone = append(gone, srv)
		case srv.member() && (srv.claimsAddress() || srv.ListConflict):
			moved = append(moved, srv)
		case !srv.member() && srv.wanted() && !srv.Retired:
			joining = append(joining, srv)
		}
	}
	for _, srv := range gone {
		if m := (move{action: ActionRemove, server: srv}); p.passes(m) {
			p.take(m, whySuperseded(srv))
		}
	}
	for _, srv := range moved {
		if m := (move{action: ActionReaddress, server: srv, address: srv.Address}); p.passes(m) {
			p.take(m, fmt.Sprintf("it has moved from %s", srv.RaftAddress))
		}
	}
	p.breakCycles(moved)
	for _, srv := range joining {
		if m := (move{action: ActionAdd, server: srv, address: srv.Address}); p.passes(m) {
			p.take(m, "it is listed and not yet a member")
		}
	}
}

func whySuperseded(srv *ServerState) string {
	return fmt.Sprintf("it is superseded: another server has taken its address, %s", srv.RaftAddress)
}

// predecessor returns the superseded member that has the address which a server claims, or nil.
func (s *State) predecessor(id raft.ServerID) *ServerState {
	claimant := s.find(id)
	if claimant == nil || !claimant.claimsAddress() {
		return nil
	}
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.Superseded && srv.RaftAddress == claimant.Address {
			return srv
		}
	}
	return nil
}

// breakCycles parks one of each ring of members that have taken each other's addresses. Raft lets
// no two members share an address, so none of them could move first.
func (p *planner) breakCycles(moved []*ServerState) {
	if len(moved) < 2 {
		return
	}
	visitedFrom := map[*ServerState]*ServerState{}
	for _, start := range moved {
		srv := start
		for p.mayMove(srv) && visitedFrom[srv] == nil {
			visitedFrom[srv] = start
			srv = p.holder(srv.Address)
		}
		if visitedFrom[srv] != start {
			continue // the chain ends, or runs into one that has been followed
		}
		parked := p.cheapestToPark(srv)
		if m := (move{action: ActionReaddress, server: parked, address: parkingAddress(parked.ID)}); p.passes(m) {
			p.take(m, fmt.Sprintf("members have taken each other's addresses; it is parked to free %s", parked.RaftAddress))
		}
	}
}

func (p *planner) mayMove(srv *ServerState) bool {
	return srv != nil && srv.claimsAddress() && p.stillAtOldAddress(srv) == ""
}

// cheapestToPark returns the member of first's ring that the quorum misses least.
func (p *planner) cheapestToPark(first *ServerState) *ServerState {
	cost := func(srv *ServerState) rank { return prefer(!srv.voter(), srv.ID != p.state.Leader) }
	cheapest := first
	for srv := p.holder(first.Address); srv != first; srv = p.holder(srv.Address) {
		if cost(srv) < cost(cheapest) || cost(srv) == cost(cheapest) && srv.ID < cheapest.ID {
			cheapest = srv
		}
	}
	return cheapest
}

// parkingAddress is unique to a server and is no host name, so dialling it fails at once.
func parkingAddress(id raft.ServerID) raft.ServerAddress {
	return raft.ServerAddress("parked/" + id)
}
