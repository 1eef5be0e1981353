package node

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/signal"
)

const (
	// handlerHeader has the name of the handler that a forwarded request is for. It is never passed on again.
	handlerHeader = "Autopilot-Handler"
	// routeHeader has what the follower's server and mux have found out about the request, as a query string.
	routeHeader = "Autopilot-Route"
	// notAppliedHeader marks the 503 after which a follower may try again.
	notAppliedHeader = "Autopilot-Not-Applied"

	requestTimeout = 5 * time.Second

	// A body is held in memory, as it may be sent again. Only so many large ones are held at once, and each must
	// arrive in time, so that slow uploads take a bounded amount and hold up no small request.
	maxBody, smallBody = 4 << 20, 32 << 10
	largeBodies        = 16
	uploadTimeout      = 10 * time.Second
)

// errNotApplied marks a failure after which the request has certainly had no effect.
var errNotApplied = errors.New("not applied")

type leaderFunc = func(http.ResponseWriter, *http.Request) error

// OnLeader returns a handler that has serve answer each request on the leader. Mount it on every server, with the same
// name. A follower forwards the request with its URL, headers, Host, RemoteAddr, Pattern and that pattern's path values.
// It cannot forward r.TLS, or what a router or other handlers have put in the request's context.
//
// If serve returns an error it must have written nothing. After one of raft's errors that mean that it did not take
// the write, such as raft.ErrNotLeader, serve is called again on the next leader. So it should write to raft at most
// once. A GET or HEAD is also repeated if its outcome is not known. The client is then answered with:
//
//	503  the request had no effect, as no leader took it in time
//	504  it may or may not have had an effect
//	500  any other error
//
// The request's context ends five seconds after its body has arrived, unless it has a deadline already. A body may
// have 4 MiB. OnLeader checks no token: see Protect. It panics if the name is empty or in use.
func (n *Node) OnLeader(name string, serve func(http.ResponseWriter, *http.Request) error) http.Handler {
	if _, taken := n.handlers.LoadOrStore(name, serve); taken || name == "" {
		panic(fmt.Sprintf("node: OnLeader needs a name of its own for each handler, and is given %q", name))
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { n.serveOnLeader(w, r, name, serve) })
}

// serveForwarded takes what a follower's OnLeader has sent to this server's port.
func (n *Node) serveForwarded(w http.ResponseWriter, r *http.Request) {
	name, _ := url.PathUnescape(r.Header.Get(handlerHeader)) // what cannot be read is no handler's name
	if serve, found := n.handlers.Load(name); found {
		n.serveOnLeader(w, withRoute(r), name, serve.(leaderFunc))
	} else { // the application may be about to add it
		refuseUnapplied(w, fmt.Errorf("the leader has no handler %q", name))
	}
}

var wildcard = regexp.MustCompile(`\{([\pL\pN_]+)`)

// routeOf returns the value of routeHeader. A wildcard's key begins with a brace, which no other does.
func routeOf(r *http.Request) string {
	route := url.Values{"host": {r.Host}, "from": {r.RemoteAddr}, "pattern": {r.Pattern}}
	for _, match := range wildcard.FindAllStringSubmatch(r.Pattern, -1) {
		route.Set(match[0], r.PathValue(match[1]))
	}
	return route.Encode()
}

// withRoute returns the request as the follower had it.
func withRoute(r *http.Request) *http.Request {
	route, _ := url.ParseQuery(r.Header.Get(routeHeader)) // routeOf has written it
	r = r.Clone(r.Context())
	r.Header.Del(routeHeader)
	r.Host, r.RemoteAddr, r.Pattern = route.Get("host"), route.Get("from"), route.Get("pattern")
	for key := range route {
		if name, isWildcard := strings.CutPrefix(key, "{"); isWildcard {
			r.SetPathValue(name, route.Get(key))
		}
	}
	return r
}

func refuseUnapplied(w http.ResponseWriter, err error) {
	w.Header().Set(notAppliedHeader, "1")
	http.Error(w, err.Error(), http.StatusServiceUnavailable)
}

func (n *Node) serveOnLeader(w http.ResponseWriter, r *http.Request, name string, serve leaderFunc) {
	if !n.requests.begin() {
		refuseUnapplied(w, errors.New("this server is shutting down"))
		return
	}
	defer n.requests.end()
	body, release, read := n.readBody(w, r)
	defer release()
	if !read {
		return
	}
	ctx, cancel := context.WithCancel(r.Context())
	defer cancel()
	defer context.AfterFunc(n.life, cancel)()
	_, timed := ctx.Deadline()
	forwarded := r.Header.Get(handlerHeader) != ""
	if !timed && (!forwarded || connOf(r) == nil) { // a follower hangs up at its own deadline
		ctx, cancel = context.WithTimeout(ctx, requestTimeout)
		defer cancel()
	}
	for {
		attempt := r.WithContext(ctx)
		attempt.Body, attempt.ContentLength, attempt.TransferEncoding = io.NopCloser(bytes.NewReader(body)), int64(len(body)), nil
		var err error
		switch _, held := n.restoring(); {
		case held:
			err = fmt.Errorf("%w: a backup is being restored", errNotApplied)
		case n.raft.State() == raft.Leader:
			err = serve(w, attempt)
		case forwarded:
			err = raft.ErrNotLeader
		default:
			err = n.forward(w, attempt, name)
		}
		isRead := r.Method == http.MethodGet || r.Method == http.MethodHead
		switch unapplied := isAny(err, errNotApplied, raft.ErrNotLeader, raft.ErrLeadershipTransferInProgress, raft.ErrEnqueueTimeout); {
		case err == nil:
		case !unapplied && !isAny(err, errNoAnswer, raft.ErrLeadershipLost, raft.ErrRaftShutdown, raft.ErrAbortedByRestore, context.DeadlineExceeded, context.Canceled):
			http.Error(w, err.Error(), http.StatusInternalServerError)
		case !unapplied && !isRead:
			http.Error(w, "the write may or may not be applied: "+err.Error(), http.StatusGatewayTimeout)
		case !forwarded && signal.Sleep(ctx, 50*time.Millisecond):
			continue
		default:
			refuseUnapplied(w, err)
		}
		return
	}
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

// readBody has answered the client if it could not read. Call release in any case, once the body is no longer needed.
func (n *Node) readBody(w http.ResponseWriter, r *http.Request) (_ []byte, release func(), read bool) {
	var body bytes.Buffer
	from, release := http.MaxBytesReader(w, r.Body, maxBody), func() {}
	_, err := io.CopyN(&body, from, smallBody+1)
	if err == nil {
		select {
		case n.uploads <- struct{}{}:
			release = func() { <-n.uploads }
		case <-time.After(requestTimeout):
			w.Header().Set("Connection", "close")
			refuseUnapplied(w, errors.New("too many large requests are under way"))
			return nil, release, false
		}
		late := time.AfterFunc(uploadTimeout, func() { _ = http.NewResponseController(w).SetReadDeadline(time.Now()) }) // not every writer has one
		_, err = body.ReadFrom(from)
		late.Stop()
	}
	switch tooLarge := new(http.MaxBytesError); {
	case err == nil, err == io.EOF: //nolint:errorlint // CopyN returns it as it is
		return body.Bytes(), release, true
	case errors.As(err, &tooLarge):
		http.Error(w, "the body is larger than "+inWords(tooLarge.Limit), http.StatusRequestEntityTooLarge)
	case errors.Is(err, os.ErrDeadlineExceeded):
		http.Error(w, "the body has not arrived in time", http.StatusRequestTimeout)
	default:
		http.Error(w, "reading the body: "+err.Error(), http.StatusBadRequest)
	}
	return nil, release, false
}

func inWords(size int64) string {
	if size > 0 && size%(1<<20) == 0 {
		return fmt.Sprint(size>>20, " MiB")
	}
	return fmt.Sprint(size, " bytes")
}

var errNoAnswer = errors.New("the leader has not answered")

// forward has the leader answer. If it returns an error it has written nothing.
func (n *Node) forward(w http.ResponseWriter, r *http.Request, name string) (err error) {
	_, leader := n.raft.LeaderWithID()
	if leader == "" {
		return fmt.Errorf("%w: no leader is known", errNotApplied)
	}
	base, err := n.members.urlOf(leader)
	if err != nil {
		return fmt.Errorf("%w: %w", errNotApplied, err)
	}
	var connected atomic.Bool
	trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }}
	proxy := httputil.ReverseProxy{
		Transport: n.peers, ErrorLog: n.httpLog, BufferPool: &n.buffers,
		Rewrite: func(p *httputil.ProxyRequest) {
			p.Out.URL.Scheme, p.Out.URL.Host, p.Out.URL.RawQuery, p.Out.Host = "http", strings.TrimPrefix(base, "http://"), r.URL.RawQuery, ""
			p.SetXForwarded()
			p.Out.Header.Set(handlerHeader, url.PathEscape(name))
			p.Out.Header.Set(routeHeader, routeOf(r))
			p.Out.Header.Del("Expect")
			p.Out.Header.Del("Origin") // which has been checked against this server's host
		},
		ModifyResponse: func(resp *http.Response) error {
			if resp.StatusCode != http.StatusServiceUnavailable || resp.Header.Get(notAppliedHeader) == "" {
				return nil
			}
			why, _ := io.ReadAll(io.LimitReader(resp.Body, 1<<10)) // the header is enough without it
			return fmt.Errorf("%w: %q answers: %s", errNotApplied, leader, bytes.TrimSpace(why))
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) { err = cause },
	}
	proxy.ServeHTTP(w, r.WithContext(httptrace.WithClientTrace(r.Context(), trace)))
	switch {
	case err == nil, errors.Is(err, errNotApplied):
		return err
	case !connected.Load(), errors.Is(err, errNotSent):
		return fmt.Errorf("%w: the leader %q cannot be reached: %w", errNotApplied, leader, err)
	default:
		return fmt.Errorf("%w: %w", errNoAnswer, err)
	}
}

// A bufferPool saves the proxy 32 KiB for each request.
type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Put(b []byte) { p.pool.Put(&b) }

func (p *bufferPool) Get() []byte {
	if b, found := p.pool.Get().(*[]byte); found {
		return *b
	}
	return nil
}

// requests counts those that Close waits for.
type requests struct {
	mu     sync.Mutex
	closed bool
	active sync.WaitGroup
}

func (q *requests) begin() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.closed {
		q.active.Add(1)
	}
	return !q.closed
}

func (q *requests) end() { q.active.Done() }

// drain takes no more requests, and waits for those that are under way.
func (q *requests) drain(ctx context.Context) error {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	return signal.Abandonable(ctx, func(f func()) { go f() }, func() error { q.active.Wait(); return nil })
}

// peers carries requests to the other servers, through the port and so with its encryption.
type peers struct {
	*http.Transport

	mu     sync.Mutex
	hungUp map[string]time.Time // by address
}

// errNotSent marks a request that has certainly not reached the other server.
var errNotSent = errors.New("no connection")

func newPeers(p *port) *peers {
	return &peers{hungUp: map[string]time.Time{}, Transport: &http.Transport{
		MaxIdleConnsPerHost: 64, IdleConnTimeout: time.Minute, DisableCompression: true,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			ctx, cancel := context.WithTimeout(ctx, greetingTimeout)
			defer cancel()
			c, err := p.dial(ctx, address)
			if err != nil {
				return nil, fmt.Errorf("%w: %w", errNotSent, err)
			}
			return c, nil
		},
	}}
}

// RoundTrip spares a server that has just hung up. It may be a plain raft, which logs an error for each request.
func (p *peers) RoundTrip(r *http.Request) (*http.Response, error) {
	const pause = time.Second
	p.mu.Lock()
	spare := time.Since(p.hungUp[r.URL.Host]) < pause
	p.mu.Unlock()
	if spare {
		if r.Body != nil {
			r.Body.Close()
		}
		return nil, fmt.Errorf("%w: %s has just hung up; it may not run node", errNotSent, r.URL.Host)
	}
	resp, err := p.Transport.RoundTrip(r)
	if err != nil && !errors.Is(err, errNotSent) && r.Context().Err() == nil && r.Method == http.MethodGet {
		p.mu.Lock()
		defer p.mu.Unlock()
		maps.DeleteFunc(p.hungUp, func(_ string, at time.Time) bool { return time.Since(at) >= pause })
		p.hungUp[r.URL.Host] = time.Now()
	}
	return resp, err
}
