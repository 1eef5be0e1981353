package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/cas"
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

// Reserve sets a member aside for d, if the cluster can spare it along with those that are reserved
// already, and returns a Hold if not. Of several callers only as many succeed as can be spared, also
// across a change of leader, and a server has one holder at a time. It works while the autopilot is paused.
//
// The Reservation goes into store, which must be the one whose Config the Delegate returns. A holder
// that is not empty can renew it, and so can safely ask again when an outcome is not known.
func (a *Autopilot) Reserve(ctx context.Context, store ConfigStore, id raft.ServerID, d time.Duration, holder string) (Reservation, error) {
	if d <= 0 {
		return Reservation{}, fmt.Errorf("reserve %q: the time must be positive, not %s", id, d)
	}
	if !utf8.ValidString(holder) { // JSON would store another name, which could not renew it
		return Reservation{}, fmt.Errorf("reserve %q: the holder %q is not UTF-8", id, holder)
	}
	granted := make(chan Reservation, 1)
	write := func(ctx context.Context, judged []Reservation) error {
		r := Reservation{ID: id, Until: time.Now().Add(d).UTC(), Holder: holder}
		err := editReservations(ctx, store, func(stored []Reservation) ([]Reservation, error) {
			if !slices.EqualFunc(stored, judged, Reservation.equal) {
				return nil, errReservationsChanged
			}
			return sortedReservations(append(dropReservation(stored, id), r)), nil
		})
		if err == nil {
			granted <- r
		}
		return err
	}
	for range cas.Tries {
		switch err := a.byHand(ctx, manualStep{action: ActionReserve, id: id, holder: holder, storeReservation: write}); {
		case err == nil:
			if err := a.AwaitConfig(ctx, store); err != nil {
				return Reservation{}, fmt.Errorf("reserve %q: %w", id, err)
			}
			return <-granted, nil
		case !errors.Is(err, errReservationsChanged):
			return Reservation{}, err
		}
	}
	return Reservation{}, fmt.Errorf("reserve %q: %w", id, errReservationsChanged)
}

// Release ends a server's Reservation, whoever holds it, and does nothing if it has none. Call it on
// the leader, once the server is stable again.
func (a *Autopilot) Release(ctx context.Context, store ConfigStore, id raft.ServerID) error {
	// Until the Delegate has answered, the store may lack a Reservation that an earlier leader made.
	switch s, err := a.State(); {
	case err != nil:
		return err
	case s.Problem != "":
		return fmt.Errorf("release %q: %s", id, s.Problem)
	}
	err := editReservations(ctx, store, func(stored []Reservation) ([]Reservation, error) { return dropReservation(stored, id), nil })
	if err == nil {
		err = a.AwaitConfig(ctx, store)
	}
	if err != nil {
		return fmt.Errorf("release %q: %w", id, err)
	}
	return nil
}

var errReservationsChanged = errors.New("the store's reservations are not those in the Delegate's Config")

// editReservations gives edit the stored Reservations, sorted, and stores its result if that differs.
func editReservations(ctx context.Context, store ConfigStore, edit func([]Reservation) ([]Reservation, error)) error {
	return cas.Edit(ctx, store, func(c *Config, _ uint64) (write bool, err error) {
		stored := *c
		*c = stored.clone()
		c.Reserved, err = edit(c.Reserved)
		return !c.Equal(stored), err
	})
}

// dropReservation also drops the Reservations that have expired.
func dropReservation(all []Reservation, id raft.ServerID) []Reservation {
	return slices.DeleteFunc(all, func(r Reservation) bool { return r.ID == id || !time.Now().Before(r.Until) })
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

// reserve allows one holder at a time. With two, the first to finish would release the server under the other.
func (p *planner) reserve(m move, holder string) (decision, error) {
	s, id := p.state, m.server.ID
	if r, taken := s.reservation(id); taken && (holder == "" || holder != r.Holder) {
		return decision{}, s.reservedHold(m.action, id)
	}
	safe, reason := s.SafeToStop(id)
	if !safe {
		return decision{}, m.hold(RuleLiveQuorum, reason)
	}
	return p.takeOrRefuse(m, reason)
}

// reserve stores a Reservation where another attempt would go to raft. So no step is under way
// meanwhile, and the next one reads a Config that has it.
func (e *executor) reserve(s *State, step Step, req *request) {
	if !e.beginSubmitting(s) {
		return
	}
	judged := s.Config.Reserved
	e.runner.Go(func(ctx context.Context) {
		err := e.runner.CallWithTimeout(ctx, func(ctx context.Context) error { return req.storeReservation(ctx, judged) })
		e.reader.ask()
		switch {
		case err == nil:
			e.log.Info("reserved", "id", step.ID, "holder", req.holder, "reason", step.Reason)
		case ctx.Err() != nil:
			err = fmt.Errorf("reserve %q: %w", step.ID, errOutcomeUnknown)
		default:
			err = fmt.Errorf("reserve %q: %w", step.ID, err)
		}
		req.answer(err)
		e.runner.Post(func() { e.enter(attemptIdle, time.Now()) })
	})
}
