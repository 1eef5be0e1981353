package monitor

import (
	"context"
	"fmt"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/history"
	"github.com/autopilot/autopilot/internal/link"
	"github.com/autopilot/autopilot/internal/signal"
)

// SetIdentity says which cluster this server belongs to. It then acts on no call from a server that
// has another identity, and such a server on none of its own. Give every server the same name, and no
// other cluster that name. Call it after WatchDisk, whose StableStore keeps it, and before raft.NewRaft.
//
// It returns an error if the server's data belongs to another cluster.
func (m *Monitor) SetIdentity(name string) error {
	if err := m.book().Join(name); err != nil {
		return fmt.Errorf("monitor: %w", err)
	}
	return nil
}

// Recovered gives the server that raft.RecoverCluster has made a cluster of its own a new identity, so
// that the lost servers return as strangers. An empty name makes one up. Call it where you would call
// SetIdentity.
func (m *Monitor) Recovered(name string) error {
	if name == "" {
		name = history.NewName()
	}
	err := history.CheckName(name)
	if err == nil {
		err = m.book().Update(func(r *history.Record) { *r = history.Record{Identity: history.Identity{Name: name}} })
	}
	if err != nil {
		return fmt.Errorf("monitor: %w", err)
	}
	return nil
}

func (m *Monitor) book() *history.Book { return &link.Of(m).History }

// settleIdentity is a leader's part in giving a running cluster an identity: it makes one if it was asked
// to, and makes it final once every voter has stored it. It returns when ctx ends.
func (m *Monitor) settleIdentity(ctx context.Context, r autopilot.Reporter) {
	book := m.book()
	for ctx.Err() == nil {
		changed, id := book.Changed(), book.Record().Identity
		next := id
		switch {
		case id.Name == "" && book.MakesIdentity():
			next = history.Identity{Name: history.NewName(), Provisional: true}
		case !id.Provisional:
			select {
			case <-changed:
			case <-ctx.Done():
			}
			continue
		case m.everyVoterHas(id.Name):
			next.Provisional = false
		}
		_ = book.Update(func(r *history.Record) { // a disk that fails is tried again
			if r.Identity == id {
				r.Identity = next
			}
		})
		signal.Sleep(ctx, r.Interval())
	}
}

// everyVoterHas reports whether all the voters but one, which is the leader, have said that they store name.
func (m *Monitor) everyVoterHas(name string) bool {
	untold := 0
	for _, s := range link.Of(m).Members() {
		if p := m.known(s.ID); s.Suffrage == raft.Voter && (p == nil || p.storedIdentity() != name) {
			untold++
		}
	}
	return untold == 1
}
