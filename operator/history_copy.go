package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// copyWait is the longest that a server is kept waiting for news. It is short, as it holds up the
// Shutdown of the application's http.Server.
const copyWait = time.Second

// A historyCopy has the records that one server has for another.
type historyCopy struct {
	Records []string `json:"records"` // each is a line of JSON, kept byte for byte
	Cursor  string   `json:"cursor"`
	// Identity is that of its cluster, as a server of another may have taken over a member's URL.
	Identity string `json:"identity,omitempty"`
}

func (h *Handler) getHistoryCopy(x exchange) error {
	if err := checkRequest(x, []string{"after"}); err != nil {
		return err
	}
	const most = 16
	log, cursors := h.history.log, strings.SplitN(x.URL.Query().Get("after"), ",", most)
	changed := log.changed.Next()
	if news, _ := log.after(cursors); len(news) == 0 {
		if x.turn.take(x.Context(), h.history.copier.waiting) != nil {
			changed = nil // one too many is answered after the whole wait
		}
		select {
		case <-changed:
		case <-time.After(copyWait):
		case <-x.Context().Done():
		}
		if err := x.turn.take(x.Context(), h.readers.answers); err != nil {
			return err
		}
	}
	news, cursor := log.after(cursors)
	answer := historyCopy{Records: make([]string, len(news)), Cursor: cursor, Identity: h.pilot.Standing().Identity}
	for i, r := range news {
		answer.Records[i] = string(r.line)
	}
	return reply(x, http.StatusOK, answer)
}

// A copier fetches the records that other servers have. None is ever sent one unasked, so nobody can
// add to the history through a route.
type copier struct {
	pilot   *autopilot.Autopilot
	options Options
	peers   *http.Client
	log     *eventLog
	waiting *queue // the servers that wait for news from this one
	work    sync.WaitGroup

	mu      sync.Mutex
	sources map[raft.ServerID]*source
	leader  raft.ServerID // if this server follows one
	alone   bool          // it knows of no leader
}

// A source is a server that is being copied from.
type source struct {
	stop  context.CancelFunc
	err   error     // of the last try
	tried time.Time // when that ended
}

func newCopier(pilot *autopilot.Autopilot, o Options, peers *http.Client, log *eventLog) *copier {
	return &copier{pilot: pilot, options: o, peers: peers, log: log, waiting: newQueue(1024, 0), sources: map[raft.ServerID]*source{}}
}

// observe takes what Subscribe yields. A follower copies from the leader, the leader from every member that
// answers, and a server without a leader from the voters.
func (c *copier) observe(ctx context.Context, s autopilot.State, err error) {
	wanted := map[raft.ServerID]bool{}
	switch leader := leaderIn(err); {
	case c.options.URL == nil:
	case leader != "":
		wanted[leader] = true
	case err != nil:
		for _, m := range c.pilot.Members() {
			wanted[m.ID] = m.Suffrage == raft.Voter && m.ID != c.options.ID
		}
	default:
		for _, srv := range s.Servers {
			wanted[srv.ID] = srv.Answering && srv.ID != s.Leader
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	c.leader, c.alone = leaderIn(err), errors.Is(err, autopilot.NotLeaderError{})
	for id, from := range c.sources {
		if !wanted[id] {
			from.stop()
			delete(c.sources, id)
		}
	}
	for id := range wanted {
		if wanted[id] && c.sources[id] == nil {
			ctx, stop := context.WithCancel(ctx)
			from := &source{stop: stop, tried: time.Now()}
			c.sources[id] = from
			c.work.Go(func() { c.copyFrom(ctx, id, from) })
		}
	}
}

// stop waits for the copying, whose context has ended.
func (c *copier) stop() {
	c.work.Wait()
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.sources)
}

func (c *copier) copyFrom(ctx context.Context, id raft.ServerID, from *source) {
	const shortest, longest = 10 * time.Millisecond, 5 * time.Second
	var cursor string
	for pause := shortest; ; pause = min(4*pause, longest) {
		next, err := c.fetch(ctx, id, cursor)
		if err == nil {
			cursor, pause = next, shortest
		}
		c.mu.Lock()
		from.err, from.tried = err, time.Now()
		c.mu.Unlock()
		if !signal.Sleep(ctx, pause) {
			return
		}
	}
}

func (c *copier) clientOf(id raft.ServerID) (Client, error) {
	if c.options.URL == nil {
		return Client{}, errors.New("this server has no URL for the others")
	}
	base, err := c.options.URL(id)
	return Client{URL: base, Token: c.options.Token, HTTP: c.peers, forwarded: true}, err
}

// fetch merges what a server has had since its cursor, or since it had the same as this one.
func (c *copier) fetch(ctx context.Context, id raft.ServerID, cursor string) (next string, err error) {
	client, err := c.clientOf(id)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, writeTimeout)
	defer cancel()
	answer, err := get[historyCopy](ctx, client, "history/copy", url.Values{"after": {strings.Join(append(c.log.lastCursors(), cursor), ",")}})
	if err != nil {
		return "", err
	}
	if own := c.pilot.Standing().Identity; own != "" && answer.Identity != "" && own != answer.Identity {
		return "", errors.New("a server of another cluster answers at its URL")
	} else if answer.Cursor == "" {
		return "", fmt.Errorf("%s is no autopilot", client.URL)
	}
	records := make([]*record, len(answer.Records))
	for i, line := range answer.Records {
		records[i], err = parseRecord([]byte(line))
		if err != nil {
			return "", fmt.Errorf("an event cannot be read: %w", err)
		}
	}
	c.log.merge(records)
	return answer.Cursor, nil
}

func (c *copier) notices() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch from := c.sources[c.leader]; {
	case c.alone:
		return []string{"this server is not in touch with a leader, so another may have later events"}
	case c.leader != "" && c.options.URL == nil:
		return []string{fmt.Sprintf("this server has no URL for the others, so it has only the events that it recorded itself; %s leads", c.leader)}
	case from != nil && (from.err != nil || time.Since(from.tried) > 3*copyWait):
		cause := cmp.Or(from.err, errors.New("it has not answered"))
		return []string{truncate(fmt.Sprintf("this server cannot copy from the leader %s, which may have later events: %v", c.leader, cause))}
	}
	return nil
}
