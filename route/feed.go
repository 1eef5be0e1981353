package route

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// A Mirror has the leader's State on any server, with its age. *operator.Handler is one, while its
// Run runs.
type Mirror interface {
	Status() operator.Status
}

// FeedOptions say how servers become instances.
type FeedOptions struct {
	// Service names the instances. It is required.
	Service string
	// Describe edits a server's instance, usually to set the Address, Port and Weights from the
	// server's tags, which it must not change. Without it, clients are sent to the raft address.
	// It is called for every server whenever the State's Revision changes. If it fails, or leaves an
	// instance that NewTable would refuse, that server alone is left out.
	Describe func(autopilot.ServerState, *Instance) error
	// Defaults are for the instances that Describe gives no Weights. A node's name is the server's ID.
	Defaults Defaults
	// MaxAge is how long the last State is used when no newer one comes, as during an election or
	// when this server is cut off. The default is 10 seconds, and the least is one.
	MaxAge time.Duration
	// Logger is told which servers are left out, and when the Feed is outdated. The default logs nothing.
	Logger hclog.Logger
}

// A Feed is a Source with an instance for each server in the leader's State. Each has one Check,
// named "autopilot", whose status is the first that applies:
//
//	Maintenance  it is draining, and does not lead
//	Critical     it is Unfit, and does not lead
//	Passing      a healthy voter; a non-voter that is stable, or has been healthy since the election;
//	             one whose stall or backlog does not make it Unfit
//	Warning      any other that is answering
//	Critical     the rest
//
// A leader that is Unfit is warning with a weight of 0, and so left to the clients that need the leader.
type Feed struct {
	mirror  Mirror
	options FeedOptions
	latest  atomic.Pointer[feedState]
}

// A feedState is the outcome of a look at the mirror. It is replaced, never changed.
type feedState struct {
	state   autopilot.State // from which the table was made
	table   *Table
	expires time.Time // checked at each use, so that it holds even if Run has stopped
	err     error     // for when it has expired

	// What has been logged, and still holds.
	leftOut  map[string]bool
	outdated bool
}

// feedInterval is how often a Feed looks at its mirror, which asks no other server for it.
const feedInterval = 100 * time.Millisecond

// NewFeed returns a Feed. It is outdated until Run has found a State.
func NewFeed(m Mirror, o FeedOptions) (*Feed, error) {
	var err error
	o.Defaults, err = o.Defaults.normalized()
	o.MaxAge = cmp.Or(o.MaxAge, 10*time.Second)
	switch err = cmp.Or(validateService(o.Service), err); {
	case err != nil:
		return nil, fmt.Errorf("route: %w", err)
	case o.MaxAge < time.Second: // a mirror in good order may be this old
		return nil, fmt.Errorf("route: MaxAge must be at least 1s, not %s", o.MaxAge)
	case m == nil || m == Mirror((*operator.Handler)(nil)):
		return nil, errors.New("route: the Mirror is nil")
	}
	if o.Logger == nil {
		o.Logger = hclog.NewNullLogger()
	}
	f := &Feed{mirror: m, options: o}
	f.latest.Store(&feedState{err: fmt.Errorf("%w: the Feed is not running", ErrOutdated)})
	return f, nil
}

// Table implements Source. Its error wraps ErrOutdated, and says why.
func (f *Feed) Table() (*Table, error) {
	r := f.latest.Load()
	if r.table == nil || time.Until(r.expires) < 0 {
		return nil, r.err
	}
	return r.table, nil
}

// Run follows the mirror until ctx ends. Call it on every server.
func (f *Feed) Run(ctx context.Context) {
	tick := time.NewTicker(feedInterval)
	defer tick.Stop()
	for ctx.Err() == nil {
		f.refresh()
		select {
		case <-tick.C:
		case <-ctx.Done():
		}
	}
}

func (f *Feed) refresh() {
	now, status, r := time.Now(), f.mirror.Status(), *f.latest.Load()
	if s := status.State; s != nil {
		if r.table == nil || (s.Term != r.state.Term || s.Revision != r.state.Revision) && !resigning(s) {
			r.state = fillFromEarlier(*s, r.state)
			f.rebuild(&r)
		}
		r.expires = now.Add(f.options.MaxAge - time.Duration(status.Age*float64(time.Second)))
	}
	cause := "no State has come from a leader yet"
	if r.table != nil {
		cause = fmt.Sprintf("the leader's State is more than %s old", f.options.MaxAge)
	}
	if status.Notice != "" {
		cause += ": " + status.Notice
	}
	r.err = fmt.Errorf("%w: %s", ErrOutdated, cause)

	switch outdated := r.table != nil && now.After(r.expires); {
	case outdated == r.outdated:
	case outdated:
		f.options.Logger.Warn("sending clients nowhere", "reason", cause)
		r.outdated = true
	default:
		f.options.Logger.Info("sending clients to servers again")
		r.outdated = false
	}
	f.latest.Store(&r)
}

// rebuild leaves out a server that is described badly, so that it does not take all out of service.
func (f *Feed) rebuild(r *feedState) {
	var (
		instances []Instance
		failed    []error
	)
	for _, srv := range r.state.Servers {
		in := instanceOf(f.options.Service, &r.state, srv)
		if f.options.Describe != nil {
			if err := f.options.Describe(srv, &in); err != nil {
				failed = append(failed, fmt.Errorf("the instance of %q on node %q: %w", f.options.Service, srv.ID, err))
				continue
			}
		}
		if srv.ID == r.state.Leader && unfit(&r.state, &srv) {
			in.Weights = Weights{Passing: f.options.Defaults.of(in).Passing}
		}
		instances = append(instances, in)
	}
	t, refused := buildTable(instances, f.options.Defaults)

	logged := r.leftOut
	r.table, r.leftOut = t, map[string]bool{}
	for _, err := range append(failed, refused...) {
		r.leftOut[err.Error()] = true
		if !logged[err.Error()] {
			f.options.Logger.Warn("leaving a server out", "reason", err)
		}
	}
}
