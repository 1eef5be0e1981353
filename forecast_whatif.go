package autopilot

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/hashicorp/raft"
)

// WhatIf is a change to suppose in a forecast.
type WhatIf struct {
	// Config replaces the current one, if it is not nil.
	Config *Config
	// Stop has servers that stop now, without a word. The leader notices after LastContactThreshold, and
	// the Delegate comes to list them as failed. If the leader is one, there is an Election.
	Stop []raft.ServerID
	// StayListed supposes instead that the Delegate goes on listing those as it does now. It is implied
	// if the Delegate is a Declarer.
	StayListed bool
	// Add has servers that are listed from now on, and that catch up as soon as they are added. One
	// without an Address gets one that is free.
	Add []Server
}

// A Declarer is a Delegate that may have no failure detector. Only forecasts ask.
type Declarer interface {
	// Declared reports whether a server that stops stays listed as it is, until somebody changes the list.
	Declared() bool
}

// ErrCannotAdd means that a server in WhatIf.Add has an invalid record, or an ID that is taken.
var ErrCannotAdd = errors.New("cannot suppose a new server")

// suppose makes the State that the forecast starts from.
func (f *forecast) suppose(w WhatIf, down []raft.ServerID) error {
	s := &f.state
	if w.Config != nil {
		s.Config = w.Config.clone()
	}
	if err := f.prepare(down); err != nil {
		return err
	}
	f.Start = s.Time
	if err := f.stop(w.Stop, w.StayListed); err != nil {
		return err
	}
	return f.list(w.Add)
}

func (f *forecast) stop(ids []raft.ServerID, stayListed bool) error {
	s := &f.state
	var falling []raft.ServerID
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		srv := s.find(id)
		if srv == nil {
			return fmt.Errorf("server %q: %w", id, ErrUnknownServer)
		}
		f.down[id], f.stopping.noticed = true, s.Time.Add(s.Config.LastContactThreshold)
		if srv.Answering {
			falling = append(falling, id)
		}
		if !stayListed && !srv.Stale && srv.Status == StatusAlive {
			f.stopping.failing = append(f.stopping.failing, id)
		}
	}
	if len(f.stopping.failing) > 0 {
		f.assume("The Delegate is taken to list %s as failed in a moment, as a failure detector would. A server that stays listed as alive "+
			"is never pruned, and one that is listed as left is pruned at once.", idList(f.stopping.failing))
	}
	if len(falling) > 1 && !f.down[s.Leader] {
		f.assume("%s are taken to fall silent in the same instant. If not, the first to do so is the first to be replaced or pruned.", idList(falling))
	}
	return nil
}

// list adds the servers that are yet to come.
func (f *forecast) list(servers []Server) error {
	s := &f.state
	for _, record := range servers {
		record.Address = cmp.Or(record.Address, freeAddress(record.ID))
		srv := ServerState{Server: record.clone(), Suffrage: NonMember}
		at, taken := slices.BinarySearchFunc(s.Servers, srv, compareIDs)
		switch err := f.prepareServer(&srv); {
		case record.ID == "":
			return fmt.Errorf("%w: it has no ID", ErrCannotAdd)
		case err != nil:
			return fmt.Errorf("%w: %w", ErrCannotAdd, err)
		case taken:
			return fmt.Errorf("%w: there already is a server %q", ErrCannotAdd, srv.ID)
		}
		s.Servers = slices.Insert(s.Servers, at, srv)
		f.takeAddress(&srv)
	}
	return nil
}

// takeAddress has a newcomer reply in place of a silent member whose address it has.
func (f *forecast) takeAddress(newcomer *ServerState) {
	for i := range f.state.Servers {
		if old := &f.state.Servers[i]; old.RaftAddress == newcomer.Address && (!old.Answering || f.down[old.ID]) {
			old.Usurper = newcomer.ID
		}
	}
}

// freeAddress stands in for the address of a server that has none yet.
func freeAddress(id raft.ServerID) raft.ServerAddress { return raft.ServerAddress("new/" + id) }

func (f *forecast) assume(format string, args ...any) {
	f.Assumptions = append(f.Assumptions, fmt.Sprintf(format, args...))
}

// assumeOfTheCourse names what the Steps and the End rest on.
func (f *forecast) assumeOfTheCourse() {
	var vouchedFor, ailing []raft.ServerID
	for i := range f.End.Servers {
		switch srv := &f.End.Servers[i]; {
		case !srv.member():
		case !srv.Answering && !srv.Stale && srv.Status == StatusAlive:
			vouchedFor = append(vouchedFor, srv.ID)
		case srv.Answering && (!srv.Responsive || srv.Backlogged):
			ailing = append(ailing, srv.ID)
		}
	}
	if together := addedTogether(f.Steps); len(together) > 1 {
		f.assume("%s are taken to catch up in the same instant. If not, the first to be stable is the first to get a vote.", idList(together))
	}
	outlasts := func(r Reservation) bool { return f.Election != nil && r.Until.After(f.Election.Time) }
	if slices.ContainsFunc(f.End.Config.Reserved, outlasts) {
		f.assume("A reservation expires by the clock. The steps that wait for that do not wait for the election too, and may overtake others.")
	}
	if len(vouchedFor) > 0 {
		f.assume("The Delegate is taken to go on listing %s as alive. A silent server is pruned only if it does not.", idList(vouchedFor))
	}
	if len(ailing) > 0 {
		f.assume("The lag, stall or backlog of %s is taken to last.", idList(ailing))
	}
}

// addedTogether returns the servers that are added at the same time as another.
func addedTogether(steps []Step) (ids []raft.ServerID) {
	adds := slices.DeleteFunc(slices.Clone(steps), func(step Step) bool { return step.Action != ActionAdd })
	for i, step := range adds {
		if i > 0 && adds[i-1].Time.Equal(step.Time) || i+1 < len(adds) && adds[i+1].Time.Equal(step.Time) {
			ids = append(ids, step.ID)
		}
	}
	return ids
}
