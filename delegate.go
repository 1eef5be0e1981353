package autopilot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/signal"
)

// A reading is one answer of the Delegate. A part that failed is nil.
type reading struct {
	number  uint64 // the latest that had been asked for when this one began
	config  *Config
	list    *listing
	problem string
}

// A delegateReader reads the Delegate off the loop.
type delegateReader struct {
	delegate Delegate
	interval time.Duration
	runner   *call.Runner

	readings      chan reading
	asked         atomic.Uint64
	wake          chan struct{}
	readingConfig atomic.Bool // the Config is being read without the list
}

func newDelegateReader(d Delegate, interval time.Duration, runner *call.Runner) *delegateReader {
	return &delegateReader{delegate: d, interval: interval, runner: runner, readings: make(chan reading), wake: make(chan struct{}, 1)}
}

// ask returns the number that a reading will have if it begins after now, and has one begin. It may
// be called from any goroutine.
func (d *delegateReader) ask() uint64 {
	defer signal.Poke(d.wake)
	return d.asked.Add(1)
}

// poll sends readings until ctx ends.
func (d *delegateReader) poll(ctx context.Context) {
	var (
		last    *listing
		changed <-chan struct{}
	)
	timer := time.NewTimer(d.interval)
	defer timer.Stop()
	for ctx.Err() == nil {
		if n, ok := d.delegate.(Notifier); ok {
			changed = n.Changed()
		}
		r := d.read(ctx, last)
		if r.list != nil {
			last = r.list
		}
		select {
		case d.readings <- r:
		case <-ctx.Done():
		}

		timer.Reset(d.interval)
		select {
		case <-timer.C:
		case <-changed:
		case <-d.wake:
		case <-ctx.Done():
		}
	}
}

// read asks for the list and then for the Config, so that a slow list does not hide a pause.
func (d *delegateReader) read(ctx context.Context, last *listing) reading {
	r := reading{number: d.asked.Load()}

	var list *listing
	err := d.runner.CallWithTimeout(ctx, func(ctx context.Context) error {
		servers, err := d.delegate.KnownServers(ctx)
		if err == nil {
			list, err = last.update(servers)
		}
		return err
	})
	if err == nil {
		r.list = list
	} else {
		r.problem = fmt.Sprintf("cannot use the Delegate's list of servers: %v", err)
	}

	r.config, err = d.readConfig(ctx)
	if err != nil {
		r.problem = fmt.Sprintf("cannot use the Delegate's Config: %v", err)
	}
	return r
}

// readConfigAlone has the loop accept a Config that waits neither for the FSM nor for the list, unless
// one was read within the last pause.
func (d *delegateReader) readConfigAlone(pause time.Duration, accept func(*Config)) {
	if d.readingConfig.Swap(true) {
		return
	}
	d.runner.Go(func(ctx context.Context) {
		defer d.readingConfig.Store(false)
		if config, err := d.readConfig(ctx); err == nil {
			d.runner.Post(func() { accept(config) })
		}
		signal.Sleep(ctx, pause)
	})
}

func (d *delegateReader) readConfig(ctx context.Context) (*Config, error) {
	var config Config
	err := d.runner.CallWithTimeout(ctx, func(ctx context.Context) error {
		c, err := d.delegate.Config(ctx)
		if err != nil {
			return err
		}
		config = c.clone()
		return config.Validate()
	})
	if err != nil {
		return nil, err
	}
	return &config, nil
}

// A listing is the Delegate's list, checked, sorted and with one record for each ID. It is never
// changed, so a new pointer means a new list.
type listing struct {
	records  []record
	position map[raft.ServerID]int
	order    []int // the positions of the records in the order they first came in
}

type record struct {
	Server
	conflict raft.ServerAddress // that of another live record with this ID, if one disagrees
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
			if (first.conflict == "" || first.conflict == first.Address) && s.Status.live() && !first.agrees(s) {
				first.conflict = s.Address
			}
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

func (r *record) is(s *Server) bool { return r.conflict == "" && r.equal(s) }

// compareRecords sorts by ID, and puts first the record of an ID that wins: the one that is most
// alive. Ties are broken by content, so that the order of the list never matters.
func compareRecords(a, b *Server) int {
	if c := cmp.Compare(a.ID, b.ID); c != 0 {
		return c
	}
	order := []Status{StatusAlive, StatusUnknown, StatusFailed, StatusLeft}
	return cmp.Or(slices.Index(order, a.Status)-slices.Index(order, b.Status), cmp.Compare(fmt.Sprint(*a), fmt.Sprint(*b)))
}

// callbacks is the executor's side toward the application: the calls that steps wait for. Only the
// loop uses it.
type callbacks struct {
	delegate            Delegate
	joinHook, leaveHook Hook
	joinsOnRequest      bool
	mirrorsRaft         bool
	requests            *requestQueue
	runner              *call.Runner
	log                 hclog.Logger
}

// prepare returns what to submit for a decision's steps once the application has done its part.
// Until then it returns nothing, and starts that part.
func (c *callbacks) prepare(o *observation, steps []Step, req *request) []Step {
	switch step, srv := steps[0], o.state.find(steps[0].ID); {
	case step.Action == ActionAdd && srv.AwaitsJoinHook:
		c.callJoinHook(o, srv)
		return nil
	case step.Action == ActionRemove:
		return c.prepareRemoval(o, step, req)
	default:
		return steps
	}
}

var (
	errStillListed = errors.New("the Delegate still lists it, so it would be added again")
	errStillWanted = errors.New("the Delegate still lists it as unknown; list it as failed, or remove it by hand")
)

// prepareRemoval takes a removal into its next phase.
func (c *callbacks) prepareRemoval(o *observation, step Step, req *request) []Step {
	srv, w := o.state.find(step.ID), o.workFor(step.ID)
	r := &w.removal
	defer func() { c.log.Debug("removal", "id", step.ID, "phase", r.phase) }()
	// A retired server may stay listed, as it is never added. A list that follows raft drops it by itself.
	listed := w.listed && (!srv.Retired || !srv.wanted()) && !c.mirrorsRaft
	switch {
	case listed && r.unlist.Phase() != call.Succeeded:
		c.callUnlist(srv, r, req)
	case listed && srv.wanted() && !c.joinsOnRequest:
		r.unlist.Reject(errStillListed)
		refuseIfFailed(req, unlistCall, &r.unlist)
	case listed && srv.wanted() && req == nil:
		r.unlist.Reject(errStillWanted)
	case c.leaveHook == nil || r.phase == removalReady && !srv.voter():
		return []Step{step}
	case srv.voter():
		r.handle(demotionBegun)
		return []Step{{Action: ActionDemote, ID: srv.ID, Reason: "it is to be removed after its leave hook, as " + step.Reason}}
	default:
		c.callLeaveHook(o, srv, req)
	}
	return nil
}

func (c *callbacks) callUnlist(srv *ServerState, r *removal, req *request) {
	record := srv.clone()
	r.handle(unlistCalled)
	r.unlist.Start(c.runner, func(ctx context.Context) error {
		return c.runner.CallWithTimeout(ctx, func(ctx context.Context) error { return c.delegate.RemoveFailedServer(ctx, record) })
	}, func() { refuseIfFailed(req, unlistCall, &r.unlist) })
}

func (c *callbacks) callLeaveHook(o *observation, srv *ServerState, req *request) {
	w, record := o.workFor(srv.ID), srv.clone()
	staying := peersForHook(o, srv.ID, func(other *ServerState) bool { return other.member() && !other.Stale && !other.Failed })
	w.join.Drop() // it needs the join hook again before it votes
	r := &w.removal
	r.handle(leaveHookCalled)
	r.leave.Start(c.runner, func(ctx context.Context) error { return c.leaveHook(ctx, record, staying) }, func() {
		if r.leave.Phase() == call.Succeeded {
			r.handle(leaveHookSucceeded)
		}
		refuseIfFailed(req, leaveCall, &r.leave)
	})
}

func (c *callbacks) callJoinHook(o *observation, srv *ServerState) {
	record := srv.clone()
	sources := peersForHook(o, srv.ID, func(other *ServerState) bool { return other.Healthy && !other.AwaitsJoinHook })
	o.workFor(srv.ID).join.Start(c.runner, func(ctx context.Context) error { return c.joinHook(ctx, record, sources) }, func() {})
}

// startJoinHooks calls the join hook for the non-voters that this leader did not add itself, or that
// have been listed again after their leave hook.
func (c *callbacks) startJoinHooks(o *observation) {
	s := &o.state
	if c.joinHook == nil || s.Config.Paused || s.Problem != "" {
		return
	}
	for i, w := range o.work {
		srv := &s.Servers[i]
		if srv.AwaitsJoinHook && srv.member() && !srv.ListConflict && !w.removal.leaving() &&
			!w.join.Busy() && !w.join.Waiting(s.Time) && needsToJoin(s, srv, c.requests) {
			c.callJoinHook(o, srv)
		}
	}
}

// refuseIfFailed answers the request, if there is one, that a callback has failed for.
func refuseIfFailed(req *request, kind callbackKind, c *call.Callback) {
	if req != nil && c.Phase() == call.Failed {
		h, _ := kind.hold(c, req.action, req.id, time.Now())
		req.answer(h)
	}
}

// peersForHook returns the records of the other servers that are fit for a hook to rely on. If the
// list has disowned them all, the responsive voters will do.
func peersForHook(o *observation, id raft.ServerID, fit func(*ServerState) bool) []Server {
	var best, voters []Server
	for i, w := range o.work {
		switch other := &o.state.Servers[i]; {
		case other.ID == id || w.removal.leaving():
		case fit(other):
			best = append(best, other.clone())
		case other.voter() && other.Responsive:
			voters = append(voters, other.clone())
		}
	}
	if len(best) == 0 {
		return voters
	}
	return best
}

// A removal is the application's part in taking one server out of raft. The step is planned and
// proved afresh in each phase, so the guard may hold it in any of them.
type removal struct {
	phase   removalPhase
	hadVote bool          // when the removal began to demote it
	unlist  call.Callback // Delegate.RemoveFailedServer
	leave   call.Callback // the leave hook
}

// A removalPhase is how far a removal has come. It skips those that it does not need: a stale server
// is not listed, a non-voter has no vote, and without a leave hook raft removes it after unlisting.
//
//	none ─▶ unlisting ─▶ demoting ─▶ leave-hook ─▶ ready ─▶ (raft removes it)
//
// A server that is wanted again goes back to none, by way of cancelling if its leave hook is running.
type removalPhase uint8

const (
	removalNone       removalPhase = iota
	removalUnlisting               // the Delegate has been asked to stop listing it
	removalDemoting                // it loses its vote ahead of the leave hook
	removalLeaveHook               // the leave hook runs, or has failed
	removalReady                   // the leave hook has succeeded
	removalCancelling              // it is wanted again, and the leave hook has been told to stop
)

func (p removalPhase) String() string {
	return [...]string{"none", "unlisting", "demoting", "leave-hook", "ready", "cancelling"}[p]
}

type removalEvent uint8

const (
	unlistCalled   removalEvent = iota
	unlistOutdated              // it is neither failed nor to be removed by hand any more
	demotionBegun
	leaveHookCalled
	leaveHookSucceeded
	wantedAgain
	serverGone
)

// handle is the one place where a removal changes its phase.
func (r *removal) handle(event removalEvent) {
	switch event {
	case unlistCalled: // in a later phase too, if it was stale and is listed again as failed
		if r.phase == removalNone {
			r.phase = removalUnlisting
		}
	case unlistOutdated:
		r.unlist.Drop()
		if r.phase == removalUnlisting {
			r.phase = removalNone
		}
	case demotionBegun:
		r.leave.Drop() // whatever it did, it did before this vote
		r.phase, r.hadVote = removalDemoting, true
	case leaveHookCalled:
		r.phase = removalLeaveHook
	case leaveHookSucceeded:
		r.phase = removalReady
	case wantedAgain:
		r.leave.Drop()
		r.hadVote = false
		switch {
		case r.leave.Busy():
			r.phase = removalCancelling
		case r.unlist.Busy():
			r.phase = removalUnlisting
		default:
			r.phase = removalNone
		}
	case serverGone:
		r.unlist.Drop()
		r.leave.Drop()
		r.phase, r.hadVote = removalNone, false
	}
}

// leaving reports whether the server may have lost its vote or its data to the removal.
func (r *removal) leaving() bool { return r.phase > removalUnlisting }

func (r *removal) idle() bool {
	return r.phase == removalNone && r.unlist.Phase() == call.Idle && r.leave.Phase() == call.Idle
}

// causedUnlisting reports whether srv is off the list only because the removal asked for that. It
// then keeps its class in the order of pruning, and does not wait out StaleGrace as well.
func (r *removal) causedUnlisting(srv *ServerState) bool {
	return r.unlist.Phase() != call.Idle && (srv.Status == StatusLeft || srv.Status != StatusAlive && !srv.Answering)
}

// A callbackKind is how Holds speak of a callback.
type callbackKind struct {
	name string
	rule Rule
}

var (
	joinCall   = callbackKind{"the join hook", RuleHook}
	leaveCall  = callbackKind{"the leave hook", RuleHook}
	unlistCall = callbackKind{"RemoveFailedServer", RuleDelegate}
)

// removalOrderWait is how long a callback keeps later removals waiting, so that they keep their
// order. After that it holds its own server alone.
const removalOrderWait = 250 * time.Millisecond

// hold returns the Hold on a step that needs c, while that fails or is slow.
func (k callbackKind) hold(c *call.Callback, action Action, id raft.ServerID, now time.Time) (Hold, bool) {
	h := Hold{Action: action, ID: id, Rule: k.rule}
	switch {
	case c.Failures > 0 && c.Busy():
		h.Reason = k.name + " did not succeed: " + c.Cause
	case c.Waiting(now):
		h.Reason, h.Until = k.name+" did not succeed: "+c.Cause, c.Until
	case c.Busy() && (action != ActionRemove || now.Sub(c.Started()) >= removalOrderWait):
		h.Reason = k.name + " has not returned yet"
	default:
		return Hold{}, false
	}
	return h, true
}

// reviewWork drops the work that events have overtaken, and lists the steps that wait for the rest.
func (o *observer) reviewWork() {
	s := &o.state
	s.Blocked = nil // a new slice, as the last one has been published
	if b := o.memory.transferBackoff(); b.Waiting(s.Time) {
		s.Blocked = []Hold{{Action: ActionTransfer, Rule: RuleRetry, Reason: "the last transfer failed: " + b.Cause, Until: b.Until}}
	}
	for i, w := range o.work {
		if w.idle() {
			continue
		}
		srv := &s.Servers[i]
		if !srv.Failed && !srv.Retired && !o.requests.has(ActionRemove, srv.ID) {
			if !w.removal.unlist.Busy() {
				w.removal.handle(unlistOutdated)
			}
			if srv.wanted() {
				w.removal.handle(wantedAgain)
				srv.Leaving, srv.HadVote = w.removal.leaving(), w.removal.hadVote
			}
		}
		if w.join.Busy() && !needsToJoin(s, srv, o.requests) {
			w.join.Drop() // it would keep the removal waiting
		}
		if h, held := w.blocked(srv, s.Time); held {
			s.Blocked = append(s.Blocked, h)
		}
	}
	if !o.mayGiveWay {
		return
	}
	if h, held := o.giveWayHold(); held {
		s.Blocked = sortedHolds(append(s.Blocked, h))
	}
}

// needsToJoin reports whether srv is wanted, and not about to be removed.
func needsToJoin(s *State, srv *ServerState, requests *requestQueue) bool {
	threshold, _ := s.Config.deadThreshold(srv)
	overdue := srv.Failed && !s.watchedTooBriefly(srv) && s.Time.Sub(srv.SilentSince) >= threshold
	return srv.wanted() && !srv.Retired && !srv.Superseded && !overdue && !requests.has(ActionRemove, srv.ID)
}
