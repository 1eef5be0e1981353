package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/signal"
)

// SetIdentity says which cluster this server belongs to. It then acts on no call from a server that
// has another identity, and such a server on none of its own. Give every server the same name, and no
// other cluster that name. Call it after WatchDisk, whose StableStore keeps it, and before raft.NewRaft.
//
// The name replaces one that the server has only learned from others. It returns an error if the application
// has set another name before: see Rename.
func (m *Monitor) SetIdentity(name string) error { return m.setIdentity(metadata.Identity{Name: name}) }

// Rename is SetIdentity for a cluster that has had the name from, and is to have the name to. The server
// works with servers of either name, so restart them one at a time. Once all have been, go back to SetIdentity.
func (m *Monitor) Rename(from, to string) error {
	if err := metadata.CheckName(from); err != nil {
		return fmt.Errorf("monitor: %w", err)
	}
	return m.setIdentity(metadata.Identity{Name: to, Formerly: from})
}

func (m *Monitor) setIdentity(id metadata.Identity) error {
	if err := metadata.CheckName(id.Name); err != nil {
		return fmt.Errorf("monitor: %w", err)
	}
	var refusal error
	err := m.meta.Update(func(r *metadata.Record) {
		if !r.Learned && r.Refuses(id) {
			refusal = fmt.Errorf("this server's data belongs to the cluster %q, not to %q; check the name and the data's location, "+
				"or call Rename(%[1]q, %[2]q) in place of SetIdentity if the cluster is to have the new name", r.Name, id.Name)
		} else {
			r.Identity, r.Learned = id, false
		}
	})
	if err := errors.Join(refusal, err); err != nil {
		return fmt.Errorf("monitor: %w", err)
	}
	return nil
}

// Recovered gives the server that raft.RecoverCluster has made a cluster of its own a new identity, so
// that the lost servers return as strangers. An empty name makes one up. Call it where you would call
// SetIdentity, which from then on refuses the old name.
func (m *Monitor) Recovered(name string) error {
	id := metadata.Identity{Name: cmp.Or(name, metadata.RandomName())}
	err := metadata.CheckName(id.Name)
	if err == nil {
		err = m.meta.Update(func(r *metadata.Record) { *r = metadata.Record{Identity: id, Formed: true} })
	}
	if err != nil {
		return fmt.Errorf("monitor: %w", err)
	}
	return nil
}

// adoptsIdentity reports whether a server is to take the identity of the leader whose entries it accepts.
func adoptsIdentity(r *metadata.Record, leader metadata.Identity) bool {
	return !r.Final() && (r.Name != leader.Name || r.Provisional != leader.Provisional) && leader.Name != "" && metadata.CheckName(leader.Name) == nil
}

// establishIdentity is a leader's part in giving a running cluster an identity: it makes one if it has a
// Discovery, and makes it final once every voter has stored it. It returns when ctx ends.
func (m *Monitor) establishIdentity(ctx context.Context, r autopilot.Reporter) {
	for ctx.Err() == nil {
		changed, id := m.meta.Changed(), m.meta.Record().Identity
		next := id
		switch {
		case id.Name == "" && m.discovery.Load() != nil:
			next = metadata.Identity{Name: metadata.RandomName(), Provisional: true}
		case !id.Provisional:
			select {
			case <-changed:
			case <-ctx.Done():
			}
			continue
		case m.everyVoterHas(id.Name):
			next.Provisional = false
		}
		_ = m.meta.Update(func(r *metadata.Record) { // a disk that fails is tried again
			if r.Identity == id {
				r.Identity, r.Learned = next, true
			}
		})
		signal.Sleep(ctx, r.Interval())
	}
}

// everyVoterHas reports whether all the voters but one, which is the leader, have said that they store name.
func (m *Monitor) everyVoterHas(name string) bool {
	lacks := func(id raft.ServerID) bool {
		p := m.knownPeer(id)
		return p == nil || p.storedIdentity() != name
	}
	return countOf(sortedVoters(m.members()), lacks) == 1
}
