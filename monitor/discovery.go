package monitor

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/metadata"
)

// A Discovery is a Monitor's side toward a Delegate by which servers find each other, as in package gossip.
// Such a Delegate hands the cluster's identity to new servers, and says where it has met the others. An
// application that only uses one needs nothing here.
//
// Only Learn and Meet write to the disk, and only IsNew and IsFounding read from it.
type Discovery struct {
	monitor *Monitor
	self    raft.Server

	moved atomic.Bool
	mu    sync.RWMutex
	met   map[raft.ServerID]raft.ServerAddress // replaced, never changed
}

// Discovery returns the Discovery of the server self. Call it after WatchDisk and before raft.NewRaft.
//
// From then on, a leader whose cluster has no identity makes one. And a server that has run at another address
// calls only the addresses that it has been given by Meet since. Its data may be a copy, which has the IDs and
// the identity of the original, and would call the original's servers.
func (m *Monitor) Discovery(self raft.Server) (*Discovery, error) {
	if m.disk.Load() == nil {
		return nil, errors.New("monitor: there is no store for the cluster's identity yet; call WatchDisk first")
	}
	d := &Discovery{monitor: m, self: self}
	d.checkAddress()
	m.discovery.Store(d)
	return d, nil
}

// checkAddress finds out whether this server has moved. Where no address has been stored, raft's configuration
// has the last one, which is known only once there is an autopilot.
func (d *Discovery) checkAddress() {
	record := d.monitor.meta.Record()
	last := record.Address
	if last == "" && d.monitor.meta.HasNoState() {
		last = d.self.Address
	}
	if members := d.monitor.members(); last == "" && members != nil {
		last = d.self.Address
		if i := slices.IndexFunc(members, func(s raft.Server) bool { return s.ID == d.self.ID }); i >= 0 {
			last = members[i].Address
		}
	}
	if last == "" {
		return
	}
	d.mu.Lock()
	if d.met == nil && last == d.self.Address {
		d.met = record.Met
	}
	d.mu.Unlock()
	d.moved.Store(record.Moved || last != d.self.Address)
	_ = d.save() // or the next start finds the same
}

func (d *Discovery) save() error {
	return d.monitor.meta.Update(func(r *metadata.Record) {
		d.mu.RLock()
		defer d.mu.RUnlock()
		r.Address, r.Moved = d.self.Address, d.moved.Load()
		if r.Moved {
			r.Met = d.met
		}
	})
}

// Meet is given the servers that the Delegate finds alive, each at its address for raft.
func (d *Discovery) Meet(alive map[raft.ServerID]raft.ServerAddress) error {
	members := d.monitor.members()
	d.mu.Lock()
	met := map[raft.ServerID]raft.ServerAddress{}
	if members == nil {
		maps.Copy(met, d.met)
	}
	for _, s := range members {
		if address, found := d.met[s.ID]; found {
			met[s.ID] = address
		}
	}
	maps.Copy(met, alive)
	d.met = met
	d.mu.Unlock()
	if !d.moved.Load() {
		return nil
	}
	return d.save()
}

// mayCall returns an error if this server has moved, and has met nobody where the call would go. A nil
// Discovery allows every call.
func (d *Discovery) mayCall(id raft.ServerID, target raft.ServerAddress) error {
	if d == nil || !d.moved.Load() {
		return nil
	}
	address := d.monitor.resolve(id, target) // which is target if the address provider fails
	d.mu.RLock()
	defer d.mu.RUnlock()
	if d.met[id] == address || slices.Contains(slices.Collect(maps.Values(d.met)), address) {
		return nil
	}
	return fmt.Errorf("this server has a new address, and has not met %q at %s since; its data may be a copy of that server's cluster", id, address)
}

// unmet returns the members that mayCall keeps this server from.
func (d *Discovery) unmet() (ids []raft.ServerID) {
	if !d.moved.Load() {
		return nil
	}
	members := d.monitor.members()
	d.mu.RLock()
	defer d.mu.RUnlock()
	for _, s := range members {
		if s.ID != d.self.ID && d.met[s.ID] == "" {
			ids = append(ids, s.ID)
		}
	}
	slices.Sort(ids)
	return ids
}

// Members returns raft's latest configuration, or nil if no autopilot is attached to the Monitor.
func (d *Discovery) Members() []raft.Server { return d.monitor.members() }

// Identity returns the name of this server's cluster, once that is final, and the one that it is being renamed from.
func (d *Discovery) Identity() (name, formerly string) {
	if id := d.monitor.meta.Record().Identity; id.Final() {
		return id.Name, id.Formerly
	}
	return "", ""
}

// IsNew reports whether this server has neither state nor an identity.
func (d *Discovery) IsNew() bool {
	return d.monitor.meta.Record().Name == "" && d.monitor.meta.HasNoState()
}

// IsFounding reports whether this server has bootstrapped a cluster whose first voters have yet to meet.
func (d *Discovery) IsFounding() bool {
	r := d.monitor.meta.Record()
	return r.Empty && !r.Partial && !d.monitor.meta.HasNoState()
}

// Learn stores the name of this server's cluster, unless it has a final one. The name yields to one that the
// application sets.
func (d *Discovery) Learn(name string) error {
	if err := metadata.CheckName(name); err != nil {
		return err
	}
	return d.monitor.meta.Update(func(r *metadata.Record) {
		if !r.Final() {
			r.Identity, r.Learned = metadata.Identity{Name: name}, true
		}
	})
}

// SetAwaitingIdentity has the server take no call of raft's, while it has yet to learn which cluster it is to join.
func (d *Discovery) SetAwaitingIdentity(awaiting bool) { d.monitor.meta.SetAwaitingIdentity(awaiting) }

// AwaitingIdentity returns what SetAwaitingIdentity was last given.
func (d *Discovery) AwaitingIdentity() bool { return d.monitor.meta.AwaitingIdentity() }

// AddStranger has the Standing, and the leader's State, show a server of another cluster.
func (d *Discovery) AddStranger(s autopilot.Stranger) {
	d.monitor.meta.AddStranger(metadata.Stranger{Address: s.Address, Identity: s.Identity, At: time.Now()})
}
