package autopilot

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

// A Reservation is the leader's promise that the cluster can spare a server for a while. The server
// counts as stopped, gains no vote and hands over leadership.
type Reservation struct {
	ID raft.ServerID `json:"id"`
	// Until is when it expires, by the clock of whoever leads.
	Until time.Time `json:"until"`
	// Holder is the caller's name for itself. Only the same Holder can renew a Reservation.
	Holder string `json:"holder,omitempty"`
}

func (r Reservation) equal(o Reservation) bool {
	return r.ID == o.ID && r.Until.Equal(o.Until) && r.Holder == o.Holder
}

func sortedReservations(all []Reservation) []Reservation {
	all = append([]Reservation(nil), all...)
	slices.SortFunc(all, func(a, b Reservation) int { return cmp.Compare(a.ID, b.ID) })
	return all
}

func validateReservations(all []Reservation) error {
	var last raft.ServerID
	for _, r := range sortedReservations(all) {
		switch {
		case r.ID == "" || r.Until.IsZero():
			return errors.New("each of the list Reserved must have an ID and an expiry")
		case r.ID == last:
			return fmt.Errorf("the list Reserved has %q twice", r.ID)
		}
		last = r.ID
	}
	return nil
}

// reservation returns a server's Reservation, if it has one that has not expired. The Config must be
// one that clone has made.
func (s *State) reservation(id raft.ServerID) (Reservation, bool) {
	all := s.Config.Reserved
	i, found := slices.BinarySearchFunc(all, id, func(r Reservation, id raft.ServerID) int { return cmp.Compare(r.ID, id) })
	if !found || !s.Time.Before(all[i].Until) {
		return Reservation{}, false
	}
	return all[i], true
}

// reservedHold returns the Hold on a step that must wait for its server's Reservation to end.
func (s *State) reservedHold(action Action, id raft.ServerID) Hold {
	r, _ := s.reservation(id)
	h := Hold{Action: action, ID: id, Rule: RuleReserved, Reason: "it is reserved, and may stop at any moment", Until: r.Until}
	if r.Holder != "" {
		h.Reason = fmt.Sprintf("it is reserved by %q, and may stop at any moment", r.Holder)
	}
	return h
}
