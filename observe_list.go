package autopilot

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/hashicorp/raft"
)

// A listing is the Delegate's list, checked, sorted and with one record for each ID. It is never
// changed, so a new pointer means a new list.
type listing struct {
	records  []record
	position map[raft.ServerID]int
	order    []int // the positions of the records in the order they first came in
}

type record struct {
	Server
	conflict bool // another live record with this ID disagrees
}

// update returns the listing for servers, which is l itself if nothing but their order changed.
func (l *listing) update(servers []Server) (*listing, error) {
	if l != nil && l.matches(servers) {
		return l, nil
	}
	if len(servers) == 0 {
		return nil, errors.New("it is empty")
	}
	sorted := make([]*Server, len(servers))
	for i := range servers {
		if err := servers[i].Validate(); err != nil {
			return nil, err
		}
		sorted[i] = &servers[i]
	}
	slices.SortFunc(sorted, compareRecords)

	next := &listing{records: make([]record, 0, len(sorted)), position: make(map[raft.ServerID]int, len(sorted))}
	for _, s := range sorted {
		if i, twice := next.position[s.ID]; twice {
			first := &next.records[i]
			first.conflict = first.conflict || s.Status.live() && !first.agrees(s)
			continue
		}
		next.position[s.ID] = len(next.records)
		next.records = append(next.records, record{Server: s.clone()})
	}
	next.order = make([]int, len(servers))
	for i := range servers {
		next.order[i] = next.position[servers[i].ID]
	}
	if l != nil && slices.EqualFunc(l.records, next.records, func(a, b record) bool {
		return a.conflict == b.conflict && a.equal(&b.Server)
	}) {
		return l, nil
	}
	return next, nil
}

// matches spares the usual poll, at which nothing has changed, the sorting and copying.
func (l *listing) matches(servers []Server) bool {
	if len(servers) != len(l.records) || len(servers) != len(l.order) {
		return false
	}
	same := 0
	for same < len(servers) && l.records[l.order[same]].is(&servers[same]) {
		same++
	}
	if same == len(servers) {
		return true
	}
	seen := make([]bool, len(servers))
	for i := range servers {
		j, ok := l.position[servers[i].ID]
		if !ok || seen[j] || !l.records[j].is(&servers[i]) {
			return false
		}
		seen[j] = true
	}
	return true
}

func (r *record) is(s *Server) bool { return !r.conflict && r.equal(s) }

// compareRecords sorts by ID, and puts first the record of an ID that wins: the one that is most
// alive. Ties are broken by content, so that the order of the list never matters.
func compareRecords(a, b *Server) int {
	if c := cmp.Compare(a.ID, b.ID); c != 0 {
		return c
	}
	order := []Status{StatusAlive, StatusUnknown, StatusFailed, StatusLeft}
	return cmp.Or(slices.Index(order, a.Status)-slices.Index(order, b.Status), cmp.Compare(fmt.Sprint(*a), fmt.Sprint(*b)))
}

func (s *Server) equal(o *Server) bool { return s.ID == o.ID && s.Status == o.Status && s.agrees(o) }

// agrees reports whether two records of one ID say the same, apart from the status.
func (s *Server) agrees(o *Server) bool {
	return s.Address == o.Address && s.Version == o.Version && s.ReadReplica == o.ReadReplica &&
		s.Drain == o.Drain && s.LeaderPriority == o.LeaderPriority &&
		(len(s.Tags)+len(o.Tags) == 0 || maps.Equal(s.Tags, o.Tags))
}
