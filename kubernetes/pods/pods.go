// Package pods is an autopilot.Delegate for the pods of a StatefulSet, and a ConfigStore on a ConfigMap.
// A program on them needs no gossip.
//
// docs/kubernetes.md has the rules, and the RBAC that they need.
package pods

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"k8s.io/client-go/rest"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/kubernetes/internal/set"
)

// ZoneTag is the tag that has the zone of a pod's Node, for Config.ZoneTag. A server's other tags are its pod's labels.
const ZoneTag = "zone"

// Options say whose pods a Delegate lists.
type Options struct {
	// API is how to reach Kubernetes, as from rest.InClusterConfig. It is required, like the next three.
	API                    *rest.Config
	Namespace, StatefulSet string
	// Port is where raft listens in each pod.
	Port int
	// Volume names the volumeClaimTemplate that has raft's state, if there are several.
	Volume string
	// Store has the Config. Without it that is the default.
	Store  autopilot.ConfigStore
	Logger hclog.Logger
}

// Delegate lists a server for each pod. It is also a raft.ServerAddressProvider, with which raft finds a
// pod at its new IP even while there is no leader to readdress it.
type Delegate struct {
	options Options
	api     *set.Client
	reading chan struct{} // full during a read, so that an older list never replaces a newer one
	claims  *watched[claims]
	zones   map[zoneKey]*watched[string]

	run  atomic.Pointer[context.Context] // of Run, for the watches
	wake chan struct{}

	mu      sync.Mutex
	servers []autopilot.Server // of the last read, sorted by ID
	changed chan struct{}
}

// New returns a Delegate, and asks nothing of the API server yet. Call its Run too, on every server.
func New(o Options) (*Delegate, error) {
	if o.Port < 1 || o.Port > 65535 {
		return nil, fmt.Errorf("pods: Port must be from 1 to 65535, not %d", o.Port)
	}
	api, err := set.NewClient(o.API, o.Namespace, o.StatefulSet)
	if err != nil {
		return nil, fmt.Errorf("pods: %w", err)
	}
	o.Store = cmp.Or(o.Store, autopilot.MemoryStore(autopilot.DefaultConfig()))
	o.Logger = cmp.Or(o.Logger, hclog.NewNullLogger())
	return &Delegate{options: o, api: api, reading: make(chan struct{}, 1), zones: map[zoneKey]*watched[string]{}, wake: make(chan struct{}, 1), changed: make(chan struct{})}, nil
}

// Run follows the pods, their volume claims and the Nodes that have no zone yet, until ctx ends.
func (d *Delegate) Run(ctx context.Context) {
	d.run.Store(&ctx)
	defer d.run.Store(nil)
	for warned := (time.Time{}); ctx.Err() == nil; {
		wait := 50 * time.Millisecond // the changes that come in a burst share a read
		s, _, err := d.read(ctx)
		if err == nil {
			err = d.api.AwaitChange(ctx, s, d.wake)
		}
		if err == nil {
			warned = time.Time{}
		} else {
			wait = time.Second
			if ctx.Err() == nil && time.Since(warned) > time.Minute {
				warned = time.Now()
				d.options.Logger.Warn("cannot follow the pods", "error", err)
			}
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
		}
	}
}

// readTimeout is below what the autopilot gives a Delegate, so that State.Problem has the cause.
const readTimeout = 5 * time.Second

// read asks the API server for the list, and publishes it.
func (d *Delegate) read(ctx context.Context) (set.Set, []autopilot.Server, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	select {
	case d.reading <- struct{}{}:
		defer func() { <-d.reading }()
	case <-ctx.Done():
		return set.Set{}, nil, fmt.Errorf("waiting for the API server: %w", ctx.Err())
	}
	s, err := d.api.Read(ctx)
	if err != nil {
		return s, nil, err
	}
	servers, err := d.list(ctx, s)
	if err != nil {
		return s, nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !reflect.DeepEqual(servers, d.servers) {
		close(d.changed)
		d.servers, d.changed = servers, make(chan struct{})
	}
	return s, servers, nil
}

func (d *Delegate) last(id raft.ServerID) (autopilot.Server, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if i := slices.IndexFunc(d.servers, func(s autopilot.Server) bool { return s.ID == id }); i >= 0 {
		return d.servers[i], true
	}
	return autopilot.Server{}, false
}

// Config implements autopilot.Delegate.
func (d *Delegate) Config(ctx context.Context) (autopilot.Config, error) {
	c, _, err := d.options.Store.Load(ctx)
	return c, err
}

// KnownServers implements autopilot.Delegate. It asks the API server for the pods each time, and fails if that does,
// so nobody is removed on the word of an old list. The list is sorted by ID.
func (d *Delegate) KnownServers(ctx context.Context) ([]autopilot.Server, error) {
	_, servers, err := d.read(ctx)
	servers = slices.Clone(servers)
	for i := range servers {
		servers[i].Tags = maps.Clone(servers[i].Tags)
	}
	return servers, err
}

// RemoveFailedServer implements autopilot.Delegate. It deletes no pod, and so refuses the removal of a
// server that would be added again.
func (d *Delegate) RemoveFailedServer(_ context.Context, s autopilot.Server) error {
	if now, _ := d.last(s.ID); now.Status == autopilot.StatusAlive {
		return errors.New("its pod is running; retire the server, or scale down")
	}
	return nil
}

// Changed implements autopilot.Notifier.
func (d *Delegate) Changed() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.changed
}

// ServerAddr implements raft.ServerAddressProvider, from the last list that was read. For a server that
// has no address there, raft falls back on the one in its configuration.
func (d *Delegate) ServerAddr(id raft.ServerID) (raft.ServerAddress, error) {
	if s, listed := d.last(id); listed && s.Address != noAddress(id) {
		return s.Address, nil
	}
	return "", fmt.Errorf("pods: no pod is known for the server %q", id)
}
