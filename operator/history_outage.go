package operator

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/signal"
)

// No one server knows how long the cluster has been without a leader, as the others may have had one while it was away.
// But a leader needs a majority, so of any majority one has known of it. A new leader therefore asks the voters when
// they last did, and takes the latest answer.

// A TimeStore is a HistoryStore that also keeps when this server last knew of a leader, so that the history can tell
// how long all servers were down. SaveTime is called about once a second, beside the other methods, and need not be
// durable. HistoryFile returns one.
type TimeStore interface {
	SaveTime(time.Time) error
	// LoadTime returns zero if there is none.
	LoadTime() (time.Time, error)
}

// followedAt returns the last time at which a majority of the voters had answered the leader of s in its term.
func followedAt(s autopilot.State) time.Time {
	var times []time.Time
	for _, srv := range s.Servers {
		if srv.Suffrage == autopilot.Voter && srv.Term == s.Term {
			times = append(times, srv.LastContact)
		} else if srv.Suffrage == autopilot.Voter {
			times = append(times, time.Time{})
		}
	}
	if len(times) == 0 {
		return time.Time{}
	}
	slices.SortFunc(times, time.Time.Compare)
	return times[len(times)-quorum.Majority(len(times))]
}

// sightings has when this server last knew of a leader that a majority followed.
type sightings struct {
	started time.Time

	mu      sync.Mutex
	term    uint64    // of the last leader; 0 until this process has known one
	last    time.Time // zero if it is not known
	earlier time.Time // the same for the terms before that one
}

// see takes a State that has just come from the leader.
func (s *sightings) see(state autopilot.State) {
	followed := followedAt(state)
	if followed.IsZero() {
		return
	}
	s.note(state.Term, time.Now().Add(followed.Sub(state.Time))) // by this server's clock
}

// hear is told of the leader that raft knows. It may be gone again before its State has come.
func (s *sightings) hear(term uint64) {
	s.mu.Lock()
	news := term > s.term
	s.mu.Unlock()
	if news {
		s.note(term, time.Now())
	}
}

func (s *sightings) note(term uint64, at time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if term > s.term {
		s.term, s.earlier = term, s.last
	}
	if at.After(s.last) {
		s.last = at
	}
	if term < s.term && at.After(s.earlier) {
		s.earlier = at
	}
}

// A sighting is a server's answer to a new leader. It is a duration, as their clocks may differ.
type sighting struct {
	// Seconds is how long ago it last knew of an earlier leader. With AtLeast it knows only that it has not since it started.
	Seconds float64 `json:"seconds"`
	AtLeast bool    `json:"at_least,omitempty"`
}

func (s *sightings) before(term uint64) (_ sighting, known bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at := s.last
	if s.term == term {
		at = s.earlier
	}
	return sighting{time.Since(cmp.Or(at, s.started)).Seconds(), at.IsZero()}, s.term <= term
}

// load returns what an earlier process has stored.
func (s *sightings) load(ctx context.Context, store TimeStore) (stored time.Time) {
	ctx, cancel := context.WithTimeout(ctx, storeWait)
	defer cancel()
	loaded := make(chan time.Time, 1)
	go func() { at, _ := store.LoadTime(); loaded <- at }() // without it, the history says "at least"
	select {
	case stored = <-loaded:
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.term == 0 && stored.Before(s.started) {
		s.last = stored
	}
	return stored
}

// keep has the store follow, until ctx ends.
func (s *sightings) keep(ctx context.Context, store TimeStore) {
	for saved := (time.Time{}); signal.Sleep(ctx, time.Second); {
		s.mu.Lock()
		last := s.last
		s.mu.Unlock()
		if last.After(saved) && store.SaveTime(last) == nil {
			saved = last
		}
	}
}

func (h *Handler) getSighting(x exchange) error {
	term, err := strconv.ParseUint(x.URL.Query().Get("term"), 10, 64)
	if err != nil {
		return badRequest("term must be a number")
	}
	answer, known := h.history.sightings.before(term)
	if !known {
		return failure(http.StatusConflict, "this server knows of a later leader")
	}
	return reply(x, http.StatusOK, answer)
}

// recordOutage records the time without a leader that this server's election has ended, if that was a second or more.
func (h history) recordOutage(ctx context.Context, s autopilot.State) {
	type answer struct {
		began   time.Time
		atLeast bool
	}
	voters := s.With(autopilot.Voter)
	answers := make(chan *answer, len(voters))
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	var asking sync.WaitGroup
	defer asking.Wait()
	defer cancel()
	for _, id := range voters {
		asking.Go(func() {
			for ctx.Err() == nil {
				if seen, err := h.askSighting(ctx, id, s); err == nil {
					answers <- &answer{time.Now().Add(-time.Duration(seen.Seconds * float64(time.Second))), seen.AtLeast}
					return
				}
				signal.Sleep(ctx, 500*time.Millisecond)
			}
			answers <- nil
		})
	}
	var latest answer
	for range quorum.Majority(len(voters)) {
		if a := <-answers; a == nil {
			return
		} else if a.began.After(latest.began) {
			latest = *a
		}
	}
	first := h.log.last(func(r *record) bool { return r.Kind == EventLeader && r.Term < s.Term }) == nil
	length := s.Elected.Sub(latest.began)
	if length < time.Second || first && latest.atLeast {
		return
	}
	e := Event{Kind: EventOutage, Term: s.Term, Time: s.Elected.Add(-time.Microsecond), Since: latest.began, Reason: "no write could succeed meanwhile"}
	e.Summary = fmt.Sprintf("the cluster had no leader for %s", rounded(length))
	if latest.atLeast {
		e.Summary = fmt.Sprintf("the cluster had no leader for at least %s", length.Truncate(time.Second))
	}
	h.log.writeRecords(&record{Event: e})
}

func (h history) askSighting(ctx context.Context, id raft.ServerID, s autopilot.State) (sighting, error) {
	if id == s.Leader {
		if seen, known := h.sightings.before(s.Term); known {
			return seen, nil
		}
		return sighting{}, raft.ErrLeadershipLost
	}
	client, err := h.copier.clientOf(id)
	if err != nil {
		return sighting{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, time.Second) // a slow answer would pass for a later sighting
	defer cancel()
	return get[sighting](ctx, client, "history/sighting", url.Values{"term": {fmt.Sprint(s.Term)}})
}

func (h history) recordStart(o Options, lastLeader time.Time) {
	e := Event{Kind: EventStart, Time: h.sightings.started, Since: lastLeader, Summary: fmt.Sprintf("%s starts", cmp.Or(o.ID, "a server"))}
	if o.ID != "" {
		e.Servers = []raft.ServerID{o.ID}
	}
	e.Reason = "its version is " + cmp.Or(o.Version, buildVersion(), "not known")
	if !lastLeader.IsZero() && lastLeader.Before(e.Time) {
		e.Reason += fmt.Sprintf("; it last knew of a leader %s before", rounded(e.Time.Sub(lastLeader)))
	}
	h.log.write(h.pilot.Standing().Term, e)
}

func buildVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return ""
}
