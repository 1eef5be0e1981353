package foreign

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/autopilot/autopilot"
	doc "github.com/autopilot/autopilot/internal/document"
	"github.com/autopilot/autopilot/operator"
)

// A Client asks a Consul or a Vault. It sends nothing but GET.
type Client struct {
	http    *http.Client
	url     string
	product string
	// Token is sent in that program's own header.
	Token string
}

// Detect returns a Client if a Consul or a Vault is at a URL, and else nil. It sends no token, as
// these routes need none.
func Detect(ctx context.Context, client *http.Client, url string) *Client {
	c := &Client{http: client, url: strings.TrimSuffix(url, "/")}
	var seal struct{ Sealed *bool }
	if body, _, err := c.get(ctx, "sys/seal-status"); err == nil && json.Unmarshal(body, &seal) == nil && seal.Sealed != nil {
		c.product = vault
		return c
	}
	var leader *string
	if body, _, err := c.get(ctx, "status/leader?stale"); err == nil && json.Unmarshal(body, &leader) == nil && leader != nil {
		c.product = consul
		return c
	}
	return nil
}

// IsVault reports whether the server is a Vault, and not a Consul.
func (c *Client) IsVault() bool { return c.product == vault }

// Fetch returns the cluster's report and its settings. A refusal is an *operator.Error.
func (c *Client) Fetch(ctx context.Context) (*Report, autopilot.Config, error) {
	prefix := "operator/autopilot/"
	if c.IsVault() {
		prefix = "sys/storage/raft/autopilot/"
	}
	settings, _, err := c.get(ctx, prefix+"configuration")
	if err != nil {
		return nil, autopilot.Config{}, err
	}
	state, at, err := c.get(ctx, prefix+"state")
	if refusal := new(operator.Error); errors.As(err, &refusal) && refusal.StatusCode == http.StatusNotFound && !c.IsVault() {
		state, at, err = c.get(ctx, prefix+"health") // before Consul 1.9
	}
	if err != nil {
		return nil, autopilot.Config{}, err
	}
	r, err := Read(state)
	if err != nil {
		return nil, autopilot.Config{}, fmt.Errorf("%s's state: %w", c.product, err)
	}
	r.product, r.time = c.product, at
	config, _, err := readSettings(settings, autopilot.DefaultConfig(), doc.Value.SomeSettings)
	if err != nil {
		return nil, autopilot.Config{}, fmt.Errorf("%s's settings: %w", c.product, err)
	}
	return r, r.WithTags(config), nil
}

// get also returns the time by the server's clock, which may be up to a second early.
func (c *Client) get(ctx context.Context, route string) (body []byte, at time.Time, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, c.url+"/v1/"+route, nil)
	if err != nil {
		return nil, at, err
	}
	if c.Token != "" {
		req.Header.Set("X-"+c.product+"-Token", c.Token)
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, at, err
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxSize+1))
	if err != nil {
		return nil, at, err
	}
	at, err = http.ParseTime(resp.Header.Get("Date"))
	if err != nil {
		at = time.Now()
	}
	unhealthy := resp.StatusCode == http.StatusTooManyRequests && !c.IsVault() && json.Valid(body)
	if resp.StatusCode != http.StatusOK && !unhealthy {
		return nil, at, c.refusal(route, resp, body)
	}
	return body, at, nil
}

func (c *Client) refusal(route string, resp *http.Response, body []byte) error {
	said := string(body)
	if envelope := (struct{ Errors []string }{}); json.Unmarshal(body, &envelope) == nil {
		said = strings.Join(envelope.Errors, "; ")
	}
	message := fmt.Sprintf("%s answers GET /v1/%s with %s: %s", c.product, route, resp.Status, strings.Join(strings.Fields(said), " "))
	switch location := resp.Header.Get("Location"); {
	case location != "":
		message += "; it points to " + location
	case resp.StatusCode == http.StatusForbidden && c.IsVault():
		message += "; set $VAULT_TOKEN to a token that may read it"
	case resp.StatusCode == http.StatusForbidden:
		message += "; set $CONSUL_HTTP_TOKEN to a token with operator:read"
	}
	return &operator.Error{StatusCode: resp.StatusCode, Message: doc.Shorten(message)}
}
