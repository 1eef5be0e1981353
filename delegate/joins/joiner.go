package joins

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
)

// Route is the pattern under which to mount a Joiner.
const Route = "POST " + path

const (
	path = "/v1/autopilot/join"
	// urlTag has a server's URL in its record, which is how followers find the leader's.
	urlTag = "autopilot.url"
	// forwardedHeader marks a call that a follower has passed on. It is never passed on again.
	forwardedHeader = "Autopilot-Forwarded"

	maxCall     = 64 << 10
	callTimeout = 5 * time.Second
	// leaderlessWait is how long a server goes without a leader before it suspects that it has been pruned.
	leaderlessWait = 3 * time.Second
)

// JoinerOptions say who a server is, and whom it asks.
type JoinerOptions struct {
	// Self is this server's record, with its raft address.
	Self autopilot.Server
	// URL is where the others reach the mux that has this server's Joiner, as in "https://10.0.0.2:8500".
	URL string
	// Seeds are the URLs of some servers; this one's own does no harm. The members that it knows are asked too.
	Seeds []string
	// Token is the same on every server. Whoever has it can join, and is then sent all data. It is required.
	Token string
	// Transport carries the calls. The default uses no proxy.
	Transport http.RoundTripper
	// Logger is told why this server cannot join. The default logs nothing.
	Logger hclog.Logger
}

// A Joiner keeps one server in the cluster, and takes the calls of the others. Mount it at Route, and call its Run.
type Joiner struct {
	members *Members
	pilot   *autopilot.Autopilot
	options JoinerOptions
	client  *http.Client
	leaving atomic.Bool
}

// A call asks the leader to add a server or, if its Status is left, to remove it.
type call struct {
	Server   autopilot.Server `json:"server"`
	Identity string           `json:"identity,omitempty"`
}

// NewJoiner returns the Joiner of one server. Give it the Autopilot that has m.
func NewJoiner(m *Members, pilot *autopilot.Autopilot, o JoinerOptions) (*Joiner, error) {
	if m == nil || pilot == nil {
		return nil, errors.New("joins: a Joiner needs the Members and the Autopilot")
	}
	if _, _, err := m.present(); err != nil {
		return nil, err
	}
	if err := o.Self.Validate(); err != nil {
		return nil, fmt.Errorf("joins: Self: %w", err)
	}
	if o.Token == "" {
		return nil, errors.New("joins: Token is required, as whoever joins is sent all data")
	}
	for _, text := range append([]string{o.URL}, o.Seeds...) {
		if u, err := url.Parse(text); err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			return nil, fmt.Errorf("joins: URL and Seeds must be URLs with http or https, and %q is none", text)
		}
	}
	tags := map[string]string{}
	maps.Copy(tags, o.Self.Tags)
	tags[urlTag] = o.URL
	o.Self.Tags, o.Self.Status, o.Seeds = tags, autopilot.StatusUnknown, slices.Clone(o.Seeds)
	o.Logger = cmp.Or(o.Logger, hclog.NewNullLogger())
	return &Joiner{members: m, pilot: pilot, options: o, client: &http.Client{
		Transport:     cmp.Or[http.RoundTripper](o.Transport, &http.Transport{IdleConnTimeout: time.Minute}),
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}, nil
}

// URL returns the URL that a member has joined with. It works on any server, and suits operator.Options.URL.
func (j *Joiner) URL(id raft.ServerID) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	known, _, err := j.members.load(ctx)
	if err == nil && known[id].Tags[urlTag] == "" {
		err = fmt.Errorf("joins: %q has not told its URL yet", id)
	}
	return known[id].Tags[urlTag], err
}

// Leave has Run ask for this server's removal, and no longer for its place. It does not wait.
func (j *Joiner) Leave() { j.leaving.Store(true) }

// Run joins the cluster, and joins again whenever this server has been without a leader for three seconds. A server
// that was pruned while it was away is not told so. Run returns when ctx ends, or the removal after Leave is done.
func (j *Joiner) Run(ctx context.Context) {
	defer j.client.CloseIdleConnections()
	const shortest, longest = 250 * time.Millisecond, 2 * time.Second
	var joined time.Time // when it last was for certain; zero until a call has succeeded
	for pause, logged := time.Duration(0), ""; signal.Sleep(ctx, pause); {
		self := j.options.Self
		switch {
		case j.leaving.Load():
			self.Status = autopilot.StatusLeft
		case !joined.IsZero() && j.leader() != "" && slices.Contains(idsOf(j.pilot.Members()), self.ID):
			joined = time.Now()
			continue
		case time.Since(joined) < leaderlessWait:
			continue
		}
		switch err := j.askAround(ctx, call{self, j.pilot.Standing().Identity}); {
		case err == nil && self.Status == autopilot.StatusLeft:
			return
		case err == nil:
			joined, pause, logged = time.Now(), shortest, ""
		default:
			joined, pause = time.Time{}, min(max(2*pause, shortest), longest)
			if err.Error() != logged && ctx.Err() == nil {
				logged = err.Error()
				j.options.Logger.Info("no leader has taken this server's call yet", "reason", err)
			}
		}
	}
}

func (j *Joiner) leader() raft.ServerID {
	j.members.mu.Lock()
	local := j.members.local
	j.members.mu.Unlock()
	id, _ := local.Leader()
	return id
}

// askAround tries this server, which may know the leader, and then all others at once, as any may hang.
func (j *Joiner) askAround(ctx context.Context, c call) error {
	if j.leader() != "" {
		if err := j.take(ctx, c, true); err == nil || errors.As(err, new(refusal)) {
			return err
		}
	}
	urls := slices.Clone(j.options.Seeds)
	for _, m := range j.pilot.Members() {
		if base, err := j.URL(m.ID); err == nil && m.Suffrage == raft.Voter {
			urls = append(urls, base)
		}
	}
	urls = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(urls))), func(base string) bool { return base == j.options.URL })
	if len(urls) == 0 {
		return errors.New("it knows of no leader, and has no other server to ask")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers := make(chan error, len(urls))
	for _, base := range urls {
		go func() { answers <- j.send(ctx, base, c, false) }()
	}
	var causes []string
	for range urls {
		err := <-answers
		if err == nil {
			return nil
		}
		causes = append(causes, err.Error())
	}
	slices.Sort(causes)
	return errors.New(strings.Join(causes, "; "))
}

// A refusal is the leader's own answer, which no other server would change.
type refusal struct{ error }

// take answers a call on the leader, or passes it on.
func (j *Joiner) take(ctx context.Context, c call, mayForward bool) (err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if own := j.pilot.Standing().Identity; own != "" && c.Identity != "" && own != c.Identity {
		return refusal{fmt.Errorf("%q belongs to the cluster %q, and this one is %q", c.Server.ID, c.Identity, own)}
	}
	if c.Server.Status != autopilot.StatusLeft {
		err = j.members.Join(ctx, j.pilot, c.Server)
	} else if err = j.pilot.Remove(ctx, c.Server.ID); errors.Is(err, autopilot.ErrUnknownServer) {
		err = nil
	}
	var follower autopilot.NotLeaderError
	switch {
	case err == nil:
		return nil
	case !errors.As(err, &follower):
		return refusal{err}
	case follower.Leader == "" || !mayForward:
		return err
	}
	base, err := j.URL(follower.Leader)
	if err != nil {
		return err
	}
	return j.send(ctx, base, c, true)
}

func (j *Joiner) send(ctx context.Context, base string, c call, forwarded bool) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout+time.Second)
	defer cancel()
	body, _ := json.Marshal(c) // a Server always marshals
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, strings.TrimSuffix(base, "/")+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Authorization", "Bearer "+j.options.Token)
	if forwarded {
		req.Header.Set(forwardedHeader, "1")
	}
	resp, err := j.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusNoContent {
		return nil
	}
	text, _ := io.ReadAll(io.LimitReader(resp.Body, 1<<10)) // the status is enough without it
	err = fmt.Errorf("%s answers %d: %s", req.URL.Host, resp.StatusCode, bytes.TrimSpace(text))
	if resp.StatusCode == http.StatusConflict {
		return refusal{err}
	}
	return err
}

// ServeHTTP answers 204 once the server has joined or has been removed, 409 if the leader refuses, and 503 if
// no leader is reached. A follower passes the call on.
func (j *Joiner) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	want, got := sha256.Sum256([]byte("Bearer "+j.options.Token)), sha256.Sum256([]byte(r.Header.Get("Authorization")))
	if subtle.ConstantTimeCompare(want[:], got[:]) != 1 {
		http.Error(w, "the token is missing or wrong", http.StatusForbidden)
		return
	}
	var c call
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxCall)).Decode(&c)
	if err == nil {
		err = c.Server.Validate()
	}
	if err != nil {
		http.Error(w, "reading the call: "+err.Error(), http.StatusBadRequest)
		return
	}
	switch err := j.take(r.Context(), c, r.Header.Get(forwardedHeader) == ""); {
	case err == nil:
		w.WriteHeader(http.StatusNoContent)
	case errors.As(err, new(refusal)):
		http.Error(w, err.Error(), http.StatusConflict)
	default:
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	}
}
