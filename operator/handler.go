// Package operator lets operators see and steer an autopilot over HTTP: an API with its Go client,
// the autopilot routes of Consul and Vault, and a status page. Any server answers.
//
// docs/http.md lists the routes.
package operator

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
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/backup"
	"github.com/autopilot/autopilot/internal/document"
)

// Options connect a Handler to the application.
type Options struct {
	// Store has the Config that the Delegate returns. It is required.
	Store autopilot.ConfigStore
	// ID is this server's, which raft does not tell. `autopilot recover` needs it.
	ID raft.ServerID
	// Version is what the history says of this server when it starts. The default is the program's module version.
	Version string
	// URL returns where a server's Handler is mounted, as in "https://10.0.0.2:8500". Requests go
	// nowhere else. Without it a follower only names the leader, and the history is not copied.
	URL func(raft.ServerID) (string, error)
	// Authorize sees every request but those for the page's own files. Without it, reads are allowed and changes are refused.
	Authorize Authorizer
	// Token is what this server shows the others to mirror the State and copy the history, if reads need one.
	Token string
	// Transport carries requests to the other servers. The default uses no proxy.
	Transport http.RoundTripper
	// History keeps this server's copy of the history through a restart. Without it that is in memory only.
	History HistoryStore

	// Raft lets whoever may make changes save backups, which have all data.
	Raft *raft.Raft
	// Restore replaces the data with a backup's, on the leader, and Recoverer serves `autopilot recover --apply`.
	// Package node sets both.
	Restore   func(ctx context.Context, file io.Reader) error
	Recoverer Recoverer
}

// An Authorizer decides whether a request may go on. The token comes from the header Authorization:
// Bearer, X-Consul-Token or X-Vault-Token. A forwarded request is authorized again on the leader.
// It can tell the history who asks, with NameCaller.
type Authorizer func(r *http.Request, token string, change bool) bool

// TokenForChanges lets anybody read, and those with the token make changes. With an empty token nobody can.
func TokenForChanges(token string) Authorizer {
	want := sha256.Sum256([]byte(token)) // equal lengths keep the comparison's time constant
	return func(_ *http.Request, given string, change bool) bool {
		got := sha256.Sum256([]byte(given))
		return !change || subtle.ConstantTimeCompare(want[:], got[:]) == 1 && token != ""
	}
}

// Handler serves /ui and the routes under /v1/autopilot/, /v1/operator/ and /v1/sys/storage/raft/.
type Handler struct {
	pilot     *autopilot.Autopilot
	options   Options
	mux       *http.ServeMux
	peers     *http.Client
	mirror    mirror
	readers   readers
	broadcast *broadcast
	history   history
}

// NewHandler returns a Handler for an autopilot. Call its Run too.
func NewHandler(pilot *autopilot.Autopilot, o Options) (*Handler, error) {
	if pilot == nil || o.Store == nil {
		return nil, errors.New("operator: an Autopilot and a Store are required")
	}
	if o.Authorize == nil {
		o.Authorize = TokenForChanges("")
	}
	if o.Transport == nil {
		o.Transport = &http.Transport{IdleConnTimeout: time.Minute}
	}
	h := &Handler{pilot: pilot, options: o, mux: http.NewServeMux(), peers: &http.Client{Transport: o.Transport, CheckRedirect: noRedirect}}
	h.readers, h.broadcast = newReaders(), newBroadcast(pilot)
	h.history = newHistory(pilot, o, h.peers)
	h.options.Store = h.history.configs
	h.routeAPI()
	h.routeHistory()
	h.routeBackups()
	h.routeRecovery()
	h.routeConsul()
	h.routeVault()
	h.routePage()
	return h, nil
}

func noRedirect(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	h.mux.ServeHTTP(w, r)
}

const (
	// maxBody is also the limit of a query. No read has a use for a body.
	maxBody, maxReadBody = 1 << 20, 1 << 10
	// writeTimeout frees a reply that its client does not take.
	writeTimeout = 30 * time.Second
	// changeTimeout bounds the wait for a change. A removal may wait for a leave hook.
	changeTimeout = 25 * time.Second
)

// An exchange is one request, with its body read.
type exchange struct {
	*http.Request
	w    http.ResponseWriter
	body []byte
	turn *turn
}

func reply[T any](x exchange, status int, body T) error {
	data, err := json.Marshal(body)
	if err == nil {
		x.send(status, "application/json", append(data, '\n'))
	}
	return err
}

func (x exchange) send(status int, contentType string, body []byte) {
	x.turn.end()
	if server, _ := x.Context().Value(http.ServerContextKey).(*http.Server); server != nil && server.WriteTimeout == 0 {
		_ = http.NewResponseController(x.w).SetWriteDeadline(time.Now().Add(writeTimeout)) // not every writer has one
	}
	x.w.Header().Set("Content-Type", contentType)
	x.w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	x.w.WriteHeader(status)
	_, _ = x.w.Write(body) // the client has gone
}

// An errorWriter writes an error as one family of clients expects it.
type errorWriter func(x exchange, status int, err error)

// handle adds a route. If serve finds that this server does not lead, the request goes to the one that does.
func (h *Handler) handle(pattern string, refuse errorWriter, serve func(exchange) error) {
	h.mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		x := exchange{Request: r, w: w, turn: new(turn)}
		defer x.turn.end()
		record, streams, forward := func(error) {}, pattern == saveRoute || pattern == restoreRoute, h.forward
		if isChange(r) {
			ctx, recordChange := h.history.track(r, pattern)
			if !streams {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, changeTimeout)
				defer cancel()
			}
			x.Request, record = r.WithContext(ctx), recordChange
		}
		err := h.admit(x)
		switch {
		case err != nil:
		case streams:
			x.stream()
			forward, err = h.forwardStream, checkRequest(x, []string{""})
		default:
			err = x.readBody()
		}
		if err == nil && !isChange(r) {
			err = x.turn.take(r.Context(), h.readers.answers)
		}
		if err == nil {
			err = serve(x)
			record(err)
		}
		x.turn.end()
		if follower := (autopilot.NotLeaderError{}); errors.As(err, &follower) && h.mayForward(x, follower.Leader) {
			err = forward(x, follower.Leader)
		}
		if err != nil && !errors.As(err, new(startedError)) {
			refuse(x, statusOf(err), shortError{err})
		}
	})
}

func isChange(r *http.Request) bool { return r.Method != http.MethodGet && r.Method != http.MethodHead }

var sameOrigin = http.NewCrossOriginProtection()

func (h *Handler) admit(x exchange) error {
	if err := sameOrigin.Check(x.Request); err != nil {
		return failure(http.StatusForbidden, "%w", err)
	}
	switch change := isChange(x.Request); {
	case h.options.Authorize(x.Request, tokenOf(x.Request), change):
	case change:
		return failure(http.StatusForbidden, "permission denied: the token is missing or wrong, or this server allows no changes")
	default:
		return failure(http.StatusForbidden, "permission denied: the token is missing or wrong")
	}
	if len(x.URL.RawQuery) > maxBody {
		return failure(http.StatusRequestURITooLong, "the query is larger than 1 MiB")
	}
	if _, err := url.ParseQuery(x.URL.RawQuery); err != nil { // or a mangled id would count as none
		return badRequest("the query: %w", err)
	}
	return nil
}

func (x *exchange) readBody() (err error) {
	most, inWords := int64(maxBody), "1 MiB"
	if !isChange(x.Request) {
		most, inWords = maxReadBody, "1 KiB, and a read takes none"
	}
	x.body, err = io.ReadAll(http.MaxBytesReader(x.w, x.Body, most))
	if errors.As(err, new(*http.MaxBytesError)) {
		return failure(http.StatusRequestEntityTooLarge, "the body is larger than %s", inWords)
	} else if err != nil {
		return badRequest("reading the body: %w", err)
	}
	x.body = bytes.TrimPrefix(x.body, []byte("\ufeff"))
	return nil
}

func tokenOf(r *http.Request) string {
	if scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " "); strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(token)
	}
	return cmp.Or(r.Header.Get("X-Consul-Token"), r.Header.Get("X-Vault-Token"))
}

// A shortError does not give a client back all of a long text that it sent.
type shortError struct{ error }

func (e shortError) Error() string { return document.Shorten(e.error.Error()) }
func (e shortError) Unwrap() error { return e.error }

// A statusError is an error with its HTTP status.
type statusError struct {
	error
	status int
}

func (e statusError) Unwrap() error { return e.error }

func failure(status int, format string, args ...any) error {
	return statusError{fmt.Errorf(format, args...), status}
}

func badRequest(format string, args ...any) error {
	return failure(http.StatusBadRequest, format, args...)
}

func statusOf(err error) int {
	switch known := (statusError{}); {
	case errors.As(err, &known):
		return known.status
	case errors.As(err, new(autopilot.Hold)), errors.Is(err, ErrConfigChanged):
		return http.StatusConflict
	case errors.Is(err, backup.ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, autopilot.ErrUnknownServer):
		return http.StatusNotFound
	case errors.Is(err, raft.ErrLeadershipLost), errors.Is(err, context.DeadlineExceeded):
		return http.StatusGatewayTimeout
	case errors.Is(err, raft.ErrNotLeader), errors.Is(err, autopilot.ErrNotReady), errors.Is(err, autopilot.ErrNotRunning):
		return http.StatusServiceUnavailable
	default:
		return http.StatusInternalServerError
	}
}

// state returns the State if this server leads, and waits for a new leader to have one.
func (h *Handler) state(ctx context.Context) (autopilot.State, error) {
	for s, err := range h.pilot.Subscribe(ctx) {
		if !errors.Is(err, autopilot.ErrNotReady) {
			return s, h.explainRemoval(err)
		}
	}
	return autopilot.State{}, autopilot.ErrNotReady
}

// forwardedHeader marks a request from another server. It is never passed on, so none can loop.
const forwardedHeader = "Autopilot-Forwarded"

func (h *Handler) mayForward(x exchange, leader raft.ServerID) bool {
	return leader != "" && h.options.URL != nil && x.Header.Get(forwardedHeader) == ""
}

// forward has the leader answer. If it returns an error it has written nothing.
func (h *Handler) forward(x exchange, leader raft.ServerID) error {
	return h.forwardEdited(x, leader, func(body []byte) ([]byte, error) { return body, nil })
}

// forwardEdited is forward for an answer that edit may change or refuse.
func (h *Handler) forwardEdited(x exchange, leader raft.ServerID, edit func(body []byte) ([]byte, error)) error {
	x.turn.end()
	ctx := x.Context()
	if !isChange(x.Request) { // a transfer changes the leader, and its answer is still wanted
		var cancel context.CancelFunc
		ctx, cancel = h.whileLedBy(ctx, leader)
		defer cancel()
	}
	base, err := h.options.URL(leader)
	if err != nil {
		return unreachable(leader, err)
	}
	req, err := http.NewRequestWithContext(ctx, x.Method, strings.TrimSuffix(base, "/")+x.URL.Path+"?"+x.URL.RawQuery, bytes.NewReader(x.body))
	if err != nil {
		return unreachable(leader, err)
	}
	req.Header = forwardedHeaders(x.Header)
	resp, err := Client{HTTP: h.peers, forwarded: true}.send(req)
	if err != nil {
		return unreachable(leader, err)
	}
	body, err := edit(resp.body)
	if err == nil {
		x.send(resp.StatusCode, resp.Header.Get("Content-Type"), body)
	}
	return err
}

func forwardedHeaders(all http.Header) http.Header {
	kept := http.Header{}
	for _, name := range []string{"Authorization", "X-Consul-Token", "X-Vault-Token", "Cookie", callerHeader} {
		kept[name] = all[name]
	}
	return kept
}

func unreachable(leader raft.ServerID, err error) error {
	if withURL := new(url.Error); errors.As(err, &withURL) {
		err = withURL.Err // the query may have a token in it
	}
	return failure(http.StatusBadGateway, "the leader %q cannot be reached: %w", leader, err)
}

// whileLedBy returns a context that ends when this server stops following a leader, so that
// nothing keeps waiting for one that hangs.
func (h *Handler) whileLedBy(ctx context.Context, leader raft.ServerID) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for _, err := range h.pilot.Subscribe(ctx) {
			if leaderIn(err) != leader {
				cancel(errors.New("it no longer leads"))
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// leaderIn returns the leader that a follower's error names.
func leaderIn(err error) raft.ServerID {
	var follower autopilot.NotLeaderError
	errors.As(err, &follower)
	return follower.Leader
}
