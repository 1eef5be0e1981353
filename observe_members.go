package autopilot

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// merge rebuilds the servers from the list and raft's members, and carries their clocks and their
// work over. All three are sorted by ID, so one walk does it.
func (o *observer) merge(members []raft.Server) {
	var records []record
	if o.list != nil {
		records = o.list.records
	}
	if !sameMembers(members, o.members) {
		o.sorted = sortedByID(members)
		o.contacts.SetMembers(slices.DeleteFunc(slices.Clone(o.sorted), func(m raft.Server) bool { return m.ID == o.state.Leader }))
	}
	sorted := o.sorted
	old, oldWork := o.state.Servers, o.work
	servers := make([]ServerState, 0, max(len(records), len(sorted)))
	o.work = make([]*serverWork, 0, cap(servers))

	for len(records)+len(sorted) > 0 {
		var (
			id     raft.ServerID
			listed *record
			member *raft.Server
		)
		if len(records) > 0 && (len(sorted) == 0 || records[0].ID <= sorted[0].ID) {
			id, listed, records = records[0].ID, &records[0], records[1:]
		}
		if len(sorted) > 0 && (listed == nil || sorted[0].ID == id) {
			id, member, sorted = sorted[0].ID, &sorted[0], sorted[1:]
		}
		for len(old) > 0 && old[0].ID < id {
			o.retire(old[0].ID, oldWork[0])
			old, oldWork = old[1:], oldWork[1:]
		}
		if len(old) > 0 && old[0].ID == id {
			servers, o.work = append(servers, old[0]), append(o.work, oldWork[0])
			old, oldWork = old[1:], oldWork[1:]
		} else {
			// A member that was never listed counts as a potential voter: it may be one.
			servers = append(servers, ServerState{Server: Server{ID: id}, NodeType: TypeVoter, Eligible: true, MemberBeforeElection: o.merges == 0})
			o.work = append(o.work, o.newWork(id))
		}
		o.mergeServer(&servers[len(servers)-1], o.work[len(servers)-1], listed, member)
	}
	for i, w := range oldWork {
		o.retire(old[i].ID, w)
	}
	maps.DeleteFunc(o.lingering, func(_ raft.ServerID, w *serverWork) bool { return !w.busy(ActionRemove) })
	o.state.Servers, o.merged, o.members = servers, o.list, members
	o.merges++
	o.memory.retain(&o.state)
}

// newWork takes up one that lingers, so that no two callbacks for a server overlap.
func (o *observer) newWork(id raft.ServerID) *serverWork {
	w := cmp.Or(o.lingering[id], new(serverWork))
	delete(o.lingering, id)
	w.reset()
	w.flapRecord, w.wasHealthy = o.memory.flapRecord(id), false
	return w
}

func (o *observer) retire(id raft.ServerID, w *serverWork) {
	w.reset()
	o.lingering[id] = w
}

func (o *observer) mergeServer(srv *ServerState, w *serverWork, listed *record, member *raft.Server) {
	var address raft.ServerAddress
	switch {
	case member == nil:
		if srv.member() {
			*srv = ServerState{Server: srv.Server}
			w.reset()
		}
		srv.Suffrage = NonMember
	case member.Suffrage == raft.Voter:
		srv.Suffrage, address = Voter, member.Address
	default:
		srv.Suffrage, address = NonVoter, member.Address
	}
	if address != srv.RaftAddress {
		srv.RaftAddress, srv.HealthySince, srv.UnresponsiveSince = address, time.Time{}, time.Time{}
		srv.WatchedSince, w.silentFrom = o.state.Time, o.state.Time
	}

	w.listed, srv.ListConflict = listed != nil, listed != nil && listed.conflict
	if listed != nil {
		srv.Server = listed.Server
		classify(o.classifier, srv)
	} else if srv.Address == "" {
		srv.Address = address
	}
}

// A classifier is the part of a Promoter that says what kind a server is.
type classifier interface {
	NodeType(Server) NodeType
	IsPotentialVoter(NodeType) bool
}

func classify(c classifier, srv *ServerState) {
	srv.NodeType = c.NodeType(srv.Server)
	srv.Eligible = c.IsPotentialVoter(srv.NodeType)
}

func sortedByID(members []raft.Server) []raft.Server {
	return slices.SortedFunc(slices.Values(members), func(a, b raft.Server) int { return cmp.Compare(a.ID, b.ID) })
}
