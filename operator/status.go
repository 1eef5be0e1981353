package operator

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// Status is what a server knows of the cluster, with or without a leader.
type Status struct {
	// State is the leader's. If Notice is set it is the last that this server saw, or nil.
	State *autopilot.State `json:"state"`
	// Age is how many seconds ago this server got the State.
	Age float64 `json:"age"`
	// Notice says why there is no current State.
	Notice string `json:"notice,omitempty"`
	// Members is this server's own raft configuration, given with a Notice.
	Members []Member `json:"members,omitempty"`
	// ID and Standing are this server's own, given with a Notice. The ID is that in its Options.
	ID       raft.ServerID       `json:"id,omitempty"`
	Standing *autopilot.Standing `json:"standing,omitempty"`
	// Diagnosis is given with a Notice, and Thresholds with a State.
	Diagnosis  *Diagnosis        `json:"diagnosis,omitempty"`
	Thresholds map[string]string `json:"thresholds,omitempty"`
	// Cursor changes when more than a clock or a log index does.
	Cursor string `json:"cursor"`
}

// Member is a server in raft's configuration.
type Member struct {
	ID       raft.ServerID      `json:"id"`
	Address  raft.ServerAddress `json:"address"`
	Suffrage autopilot.Suffrage `json:"suffrage"`
}

func current(s autopilot.State) Status {
	return Status{State: &s, Thresholds: Thresholds(s.Config), Cursor: cursorOf(s)}
}

func cursorOf(s autopilot.State) string { return fmt.Sprintf("%d.%d", s.Term, s.Revision) }

const (
	// mirrorWait is the longest that the mirror waits for a change before it takes fresh figures.
	mirrorWait = 500 * time.Millisecond
	maxAge     = time.Second
	maxWait    = 30 * time.Second
	// Beyond a poll's wait, a new leader waits readyWait for its first State, and a follower leaderWait
	// for the leader's answer. Then each says what it lacks, so that a client does not blame it for the silence.
	readyWait, leaderWait = 2 * time.Second, 3 * time.Second
)

var errSilent = errors.New("it does not answer")

// A mirror has the leader's State as this server last saw it.
type mirror struct {
	mu     sync.Mutex
	status Status
	at     time.Time
	err    error // of the last try
}

// Run keeps the leader's State mirrored on this server until ctx ends, so that there is something
// to show when the leader is gone. It also records, copies and stores the history, and
// takes ended reservations out of the Config.
func (h *Handler) Run(ctx context.Context) {
	defer h.peers.CloseIdleConnections()
	var work sync.WaitGroup
	defer work.Wait()
	work.Go(func() { h.history.run(ctx, h.options) })
	work.Go(func() { h.dropEndedReservations(ctx) })
	for status := (Status{}); ctx.Err() == nil; {
		var err error
		status, err = h.fetch(ctx, status.Cursor)
		if err == nil {
			h.history.sightings.see(*status.State)
		}
		h.mirror.mu.Lock()
		h.mirror.err = err
		if err == nil {
			h.mirror.status, h.mirror.at = status, time.Now()
		}
		h.mirror.mu.Unlock()
		signal.Sleep(ctx, 50*time.Millisecond) // a busy leader is not asked for every change
	}
}

// fetch returns the leader's next State, be it this server or another.
func (h *Handler) fetch(ctx context.Context, after string) (Status, error) {
	s, err := h.next(ctx, after, mirrorWait)
	leader := leaderIn(err)
	if leader == "" || h.options.URL == nil {
		return current(s), err
	}
	base, err := h.options.URL(leader)
	if err != nil {
		return Status{}, unreachable(leader, err)
	}
	ctx, stop := h.whileLedBy(ctx, leader)
	defer stop()
	ctx, cancel := context.WithTimeoutCause(ctx, mirrorWait+leaderWait, errSilent)
	defer cancel()
	status, err := Client{URL: base, Token: h.options.Token, HTTP: h.peers, forwarded: true}.status(ctx, after, mirrorWait)
	if err != nil {
		return Status{}, unreachable(leader, err)
	}
	return status, noticeError(leader, status.Notice)
}

// noticeError returns an error for a notice from the server that this one takes for the leader.
func noticeError(leader raft.ServerID, notice string) error {
	if notice == "" {
		return nil
	}
	return fmt.Errorf("the leader %q has no State to give, and says: %s", leader, notice)
}

// next returns this leader's State once its cursor is not after, or when wait is over.
func (h *Handler) next(ctx context.Context, after string, wait time.Duration) (autopilot.State, error) {
	h.broadcast.await(ctx, after, wait)
	return h.state(ctx)
}

// poll is next for a request. One too many is answered after a pause, as a refusal would let idle
// polls cut the followers off from the State.
func (h *Handler) poll(x exchange, after string, wait time.Duration) (body []byte, err error) {
	mark := h.broadcast.mark()
	if after != "" {
		if x.turn.take(x.Context(), h.readers.polls) == nil {
			h.broadcast.await(x.Context(), after, wait)
		} else {
			signal.Sleep(x.Context(), min(wait, mirrorWait))
		}
		mark = h.broadcast.mark()
		if err := x.turn.take(x.Context(), h.readers.answers); err != nil {
			return nil, err
		}
	}
	ctx, cancel := context.WithTimeout(x.Context(), readyWait)
	defer cancel()
	return h.broadcast.encoded(ctx, mark, h.state)
}

// Status returns this server's own knowledge, and asks no other: the State if it leads, and else
// the mirror. The State must not be changed.
func (h *Handler) Status() Status {
	s, err := h.pilot.State()
	if err == nil {
		return current(s)
	}
	h.mirror.mu.Lock()
	status, at, mirrorErr := h.mirror.status, h.mirror.at, h.mirror.err
	h.mirror.mu.Unlock()
	if status.State != nil {
		status.Age = time.Since(at).Seconds()
	}
	switch leader := leaderIn(err); {
	case leader == "":
		return h.withNotice(status, err)
	case status.State != nil && status.State.Leader == leader && time.Since(at) <= maxAge:
		return status
	case mirrorErr == nil, errors.Is(mirrorErr, autopilot.NotLeaderError{}): // its request is still open
		return h.withNotice(status, fmt.Errorf("no State has come from the leader %q lately", leader))
	default:
		return h.withNotice(status, mirrorErr)
	}
}

func (h *Handler) withNotice(status Status, cause error) Status {
	status.Notice, status.Cursor = cause.Error(), "none"
	standing := h.pilot.Standing()
	if errors.Is(cause, autopilot.NotLeaderError{}) {
		status.Notice = "there is no leader, or this server cannot reach it"
		if removalNotice := h.removalNotice(); removalNotice != "" {
			status.Notice, standing.Reason, standing.QuorumLost = removalNotice+"; ask another server", removalNotice, false
		} else if standing.QuorumLost {
			status.Notice = "there is no leader: the quorum is lost and writes have stopped, unless this server is only cut off or was removed"
		}
	}
	status.Members, status.ID, status.Standing = h.members(), h.options.ID, &standing
	status.Diagnosis = diagnose(status)
	return status
}

func (h *Handler) members() (members []Member) {
	for _, m := range h.pilot.Members() {
		suffrage := autopilot.NonVoter
		if m.Suffrage == raft.Voter {
			suffrage = autopilot.Voter
		}
		members = append(members, Member{m.ID, m.Address, suffrage})
	}
	return members
}

func (h *Handler) getState(x exchange) error {
	query := x.URL.Query()
	after, wait := query.Get("after"), maxWait
	if query.Has("wait") {
		var err error
		wait, err = time.ParseDuration(query.Get("wait"))
		if err != nil || wait < 0 || wait > maxWait {
			return badRequest("wait must be a duration from 0s to %s, not %q", maxWait, query.Get("wait"))
		}
	}
	if query.Has("local") {
		return reply(x, http.StatusOK, h.Status())
	}

	body, err := h.poll(x, after, wait)
	if err == nil {
		x.send(http.StatusOK, "application/json", body)
		return nil
	} else if errors.Is(err, errBusy) {
		return err
	}
	x.turn.end()
	if leader := leaderIn(err); h.mayForward(x, leader) {
		if err = h.forwardState(x, leader, after, wait); err == nil {
			return nil
		}
	}
	if after == "none" { // the client knows already, and must not spin
		signal.Sleep(x.Context(), min(wait, mirrorWait))
	}
	status := h.Status()
	// While raft has a leader, this request knows better than the mirror what is wrong.
	if follows := status.Standing == nil && status.Age > 0 || status.Standing != nil && status.Standing.Reason == ""; follows {
		status = h.withNotice(status, err)
	}
	return reply(x, http.StatusOK, status)
}

// forwardState passes on the leader's State, and not its notice: that comes with what the leader knows
// of itself, which a client would take for this server's.
func (h *Handler) forwardState(x exchange, leader raft.ServerID, after string, wait time.Duration) error {
	if after == "" || after == "none" { // the leader has another cursor, and answers at once
		wait = 0
	}
	ctx, cancel := context.WithTimeoutCause(x.Context(), wait+leaderWait, errSilent)
	defer cancel()
	x.Request = x.WithContext(ctx)
	return h.forwardEdited(x, leader, func(body []byte) ([]byte, error) {
		var answer struct {
			Notice, Cursor string
			Thresholds     map[string]string
		}
		_ = json.Unmarshal(body, &answer) // the client is told of any other answer
		var status Status
		if answer.Cursor != "" && answer.Notice == "" && answer.Thresholds == nil && json.Unmarshal(body, &status) == nil {
			status.fillIn()
			return json.Marshal(status)
		}
		return body, noticeError(leader, answer.Notice)
	})
}
