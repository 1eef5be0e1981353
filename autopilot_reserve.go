package autopilot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/raft"
)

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
	granted := make(chan Reservation, 1)
	keep := func(ctx context.Context, judged []Reservation) error {
		r := Reservation{ID: id, Until: time.Now().Add(d).UTC(), Holder: holder}
		err := editReservations(ctx, store, func(stored []Reservation) ([]Reservation, error) {
			if !slices.EqualFunc(stored, judged, Reservation.equal) {
				return nil, errReservationsChanged
			}
			return sortedReservations(append(without(stored, id), r)), nil
		})
		if err == nil {
			granted <- r
		}
		return err
	}
	for range storeTries {
		switch err := a.byHand(ctx, wish{action: ActionReserve, id: id, holder: holder, keep: keep}); {
		case err == nil:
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
	defer a.Refresh()
	if err := editReservations(ctx, store, func(stored []Reservation) ([]Reservation, error) { return without(stored, id), nil }); err != nil {
		return fmt.Errorf("release %q: %w", id, err)
	}
	return nil
}

const storeTries = 10

var errReservationsChanged = errors.New("the store's reservations are not those in the Delegate's Config")

// editReservations stores an edit, and makes it again if the Config has changed meanwhile.
func editReservations(ctx context.Context, store ConfigStore, edit func([]Reservation) ([]Reservation, error)) error {
	for range storeTries {
		stored, index, err := store.Load(ctx)
		if err != nil {
			return fmt.Errorf("loading the Config: %w", err)
		}
		c := stored.clone()
		c.Reserved, err = edit(c.Reserved)
		if err != nil || c.Equal(stored) {
			return err
		}
		if set, err := store.CompareAndSet(ctx, c, index); err != nil {
			return fmt.Errorf("storing the Config: %w", err)
		} else if set {
			return nil
		}
	}
	return errors.New("the Config keeps changing")
}

// without also drops the Reservations that have expired.
func without(all []Reservation, id raft.ServerID) []Reservation {
	return slices.DeleteFunc(all, func(r Reservation) bool { return r.ID == id || !time.Now().Before(r.Until) })
}
