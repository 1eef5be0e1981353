package operator

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// Client calls a Handler on any server of a cluster, and AnyOf makes one for several. A change that the
// guard refuses returns an autopilot.Hold, and any other refusal an *Error.
type Client struct {
	// URL is where the Handler is mounted, as in "http://127.0.0.1:8500".
	URL   string
	Token string
	// Caller is who asks, such as user@host. The history has it as claimed, unless the server's Authorizer names the caller.
	Caller string
	// HTTP makes the requests. The default follows no redirect.
	HTTP *http.Client

	forwarded bool
}

// Error is a refusal by the server. errors.Is finds ErrConfigChanged and autopilot.ErrUnknownServer in it.
type Error struct {
	StatusCode int
	Message    string

	code string
}

func (e *Error) Error() string { return e.Message }

// Unwrap returns the error that a caller acts on, if it is one.
func (e *Error) Unwrap() error { return codes[e.code] }

// Status returns the leader's State or, without a leader, what the server knows.
func (c Client) Status(ctx context.Context) (Status, error) { return c.status(ctx, "", 0) }

// NextStatus is Status once that differs from last, or when wait is over, which may be up to 30 s.
func (c Client) NextStatus(ctx context.Context, last Status, wait time.Duration) (Status, error) {
	return c.status(ctx, last.Cursor, wait)
}

func (c Client) status(ctx context.Context, after string, wait time.Duration) (Status, error) {
	s, err := get[Status](ctx, c, "state", url.Values{"after": {after}, "wait": {wait.String()}})
	if err == nil && (s.Notice == "" && s.State == nil || s.Notice != "" && s.Standing == nil) {
		err = fmt.Errorf("%s is no autopilot", c.Current().URL)
	}
	s.fillIn()
	return s, err
}

// Config returns the leader's Config.
func (c Client) Config(ctx context.Context) (StoredConfig, error) {
	return get[StoredConfig](ctx, c, "config", nil)
}

// SetConfig stores a Config if the index is still the one it was read with, and else returns ErrConfigChanged.
// It leaves Reserved as it is.
func (c Client) SetConfig(ctx context.Context, s StoredConfig) error {
	_, err := c.do(ctx, http.MethodPatch, "config", url.Values{"cas": {fmt.Sprint(s.Index)}}, withoutReserved(s.Config))
	return err
}

// withoutReserved returns every key of a Config but reserved, so that the server keeps its own reservations.
func withoutReserved(config autopilot.Config) string {
	var keys map[string]json.RawMessage
	config.Reserved = nil // only an expiry can fail to marshal
	text, _ := json.Marshal(config)
	_ = json.Unmarshal(text, &keys)
	delete(keys, "reserved")
	text, _ = json.Marshal(keys)
	return string(text)
}

// Forecast tells what the autopilot will do, or would after a change that is only supposed.
func (c Client) Forecast(ctx context.Context, w autopilot.WhatIf) (autopilot.Outlook, error) {
	query := stopQuery(w.Stop)
	if w.StayListed {
		query.Set("stay_listed", "true")
	}
	for _, s := range w.Add {
		record, err := json.Marshal(s)
		if err != nil {
			return autopilot.Outlook{}, err
		}
		query.Add("add", string(record))
	}
	if w.Config != nil {
		query.Set("config", withoutReserved(*w.Config))
	}
	return get[autopilot.Outlook](ctx, c, "forecast", query)
}

// SafeToStop asks the leader whether the cluster keeps a quorum without these servers.
func (c Client) SafeToStop(ctx context.Context, ids ...raft.ServerID) (Verdict, error) {
	return get[Verdict](ctx, c, "check", stopQuery(ids))
}

func stopQuery(ids []raft.ServerID) url.Values {
	query := url.Values{}
	for _, id := range ids {
		query.Add("stop", string(id))
	}
	return query
}

// Drain adds a server to Config.Drained. It does not wait for the server to hand over.
func (c Client) Drain(ctx context.Context, id raft.ServerID) error { return c.post(ctx, "drain", id) }

// Undrain takes a server out of Config.Drained.
func (c Client) Undrain(ctx context.Context, id raft.ServerID) error {
	return c.post(ctx, "undrain", id)
}

// Retire adds a server to Config.Retired. It does not wait for the server to be removed.
func (c Client) Retire(ctx context.Context, id raft.ServerID) error { return c.post(ctx, "retire", id) }

// Unretire takes a server out of Config.Retired. If it is listed, it is then added again.
func (c Client) Unretire(ctx context.Context, id raft.ServerID) error {
	return c.post(ctx, "unretire", id)
}

// Reserve is Autopilot.Reserve on the leader.
func (c Client) Reserve(ctx context.Context, id raft.ServerID, d time.Duration, holder string) (autopilot.Reservation, error) {
	return call[autopilot.Reservation](ctx, c, http.MethodPost, "reserve", url.Values{"id": {string(id)}, "for": {d.String()}, "holder": {holder}})
}

// Release is Autopilot.Release on the leader.
func (c Client) Release(ctx context.Context, id raft.ServerID) error {
	return c.post(ctx, "release", id)
}

// Remove is Autopilot.Remove on the leader.
func (c Client) Remove(ctx context.Context, id raft.ServerID) error { return c.post(ctx, "remove", id) }

// Transfer is Autopilot.Transfer on the leader.
func (c Client) Transfer(ctx context.Context, id raft.ServerID) error {
	return c.post(ctx, "transfer", id)
}

// Pause sets Config.Paused.
func (c Client) Pause(ctx context.Context) error { return c.post(ctx, "pause", "") }

// Resume clears Config.Paused.
func (c Client) Resume(ctx context.Context) error { return c.post(ctx, "resume", "") }

func (c Client) post(ctx context.Context, route string, id raft.ServerID) error {
	query := url.Values{}
	if id != "" {
		query.Set("id", string(id))
	}
	_, err := c.do(ctx, http.MethodPost, route, query, "")
	return err
}

func get[T any](ctx context.Context, c Client, route string, query url.Values) (T, error) {
	return call[T](ctx, c, http.MethodGet, route, query)
}

func call[T any](ctx context.Context, c Client, method, route string, query url.Values) (answer T, err error) {
	body, err := c.do(ctx, method, route, query, "")
	if err != nil {
		return answer, err
	}
	if err := json.Unmarshal(body, &answer); err != nil {
		return answer, fmt.Errorf("%s does not answer as an autopilot does: %w", c.Current().URL, err)
	}
	return answer, nil
}

var defaultClient = &http.Client{CheckRedirect: noRedirect}

func (c Client) http() *http.Client { return cmp.Or(c.HTTP, defaultClient) }

// A response has been read whole, as a server can hang in the middle of one.
type response struct {
	*http.Response
	body []byte
}

func (c Client) host() string {
	u, err := url.Parse(c.URL)
	if err != nil {
		return "a URL that does not parse"
	}
	return u.Host
}

// callerHeader has Client.Caller, escaped as in a URL.
const callerHeader = "Autopilot-Caller"

func (c Client) header() http.Header {
	h := http.Header{}
	if c.Token != "" {
		h.Set("Authorization", "Bearer "+c.Token)
	}
	if c.Caller != "" {
		h.Set(callerHeader, url.PathEscape(c.Caller))
	}
	if c.forwarded {
		h.Set(forwardedHeader, "1")
	}
	return h
}

// open makes a request. Its error leaves out the URL, whose query may have a token in it.
func (c Client) open(req *http.Request) (*http.Response, error) {
	maps.Copy(req.Header, c.header())
	resp, err := c.http().Do(req)
	if withURL := new(url.Error); errors.As(err, &withURL) {
		return nil, withURL.Err
	}
	return resp, err
}

func (c Client) send(req *http.Request) (response, error) {
	resp, err := c.open(req)
	if err != nil {
		return response{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return response{resp, body}, err
}

func (c Client) request(ctx context.Context, method, route string, query url.Values, body io.Reader) (*http.Request, error) {
	return http.NewRequestWithContext(ctx, method, strings.TrimSuffix(c.URL, "/")+"/v1/autopilot/"+route+"?"+query.Encode(), body)
}

func (c Client) do(ctx context.Context, method, route string, query url.Values, body string) ([]byte, error) {
	req, err := c.request(ctx, method, route, query, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	resp, err := c.send(req)
	if err != nil {
		return nil, fmt.Errorf("asking %s: %w", req.URL.Host, err)
	}
	if resp.StatusCode/100 == 2 {
		return resp.body, nil
	}
	return nil, refusalIn(resp, req)
}

func refusalIn(resp response, req *http.Request) error {
	var refusal apiError
	if json.Unmarshal(resp.body, &refusal) != nil || refusal.Message == "" {
		refusal.Message = fmt.Sprintf("%s answered %s; is an autopilot mounted there?", cmp.Or(resp.Request, req).URL.Host, resp.Status)
	}
	if refusal.Hold != nil {
		return *refusal.Hold
	}
	return &Error{resp.StatusCode, refusal.Message, refusal.Code}
}
