package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/user"
	"strings"
	"time"
	"unicode"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/foreign"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/operator"
)

// remote has the flags that lead to a live cluster.
type remote struct {
	Addr       string `env:"AUTOPILOT_ADDR" default:"127.0.0.1:8500" placeholder:"URL,..." help:"One or more servers of the cluster, or of a Consul or Vault to look at (${default})."`
	CACert     string `name:"ca-cert" env:"AUTOPILOT_CACERT" placeholder:"FILE" help:"Trust only the certificates in this PEM file."`
	ClientCert string `env:"AUTOPILOT_CLIENT_CERT" and:"client" placeholder:"FILE" help:"A certificate to show the server."`
	ClientKey  string `env:"AUTOPILOT_CLIENT_KEY" and:"client" placeholder:"FILE" help:"Its key."`
	ServerName string `env:"AUTOPILOT_SERVER_NAME" placeholder:"NAME" help:"The name in the servers' certificates, if that is not their address."`
	As         string `env:"AUTOPILOT_AS" placeholder:"NAME" help:"Who you are, for the history. The default is user@host."`
}

// client connects as the flags say. The token has no flag, which ps would show.
func (r *remote) client() (operator.Client, error) {
	config, scheme := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: r.ServerName}, "http://"
	if r.CACert != "" {
		pem, err := os.ReadFile(r.CACert)
		if err != nil {
			return operator.Client{}, err
		}
		config.RootCAs, scheme = x509.NewCertPool(), "https://"
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return operator.Client{}, fmt.Errorf("%s has no certificate in PEM", r.CACert)
		}
	}
	if r.ClientCert != "" {
		pair, err := tls.LoadX509KeyPair(r.ClientCert, r.ClientKey)
		if err != nil {
			return operator.Client{}, fmt.Errorf("the client's certificate: %w", err)
		}
		config.Certificates, scheme = []tls.Certificate{pair}, "https://"
	}
	urls := splitAddresses(r.Addr)
	if len(urls) == 0 {
		return operator.Client{}, errors.New("--addr names no server")
	}
	web := &http.Client{
		Timeout: 30 * time.Second, Transport: &http.Transport{TLSClientConfig: config, Proxy: http.ProxyFromEnvironment},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	var servers []operator.Client
	for _, address := range urls {
		if !strings.Contains(address, "://") {
			address = scheme + address
		}
		// A mistyped one must not wait to be noticed until the others are down.
		if u, err := url.Parse(address); err != nil {
			return operator.Client{}, fmt.Errorf("--addr: %w", err)
		} else if u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			return operator.Client{}, fmt.Errorf("--addr: %q is neither a host and port nor a URL with http or https", u.Redacted())
		}
		servers = append(servers, operator.Client{URL: address, HTTP: web})
	}
	client := operator.AnyOf(servers...)
	client.Token = strings.TrimSpace(os.Getenv("AUTOPILOT_TOKEN")) // set here, it stays out of the requests for a Consul's or Vault's routes
	client.Caller = cmp.Or(r.As, userAtHost())
	return client, nil
}

func userAtHost() string {
	name := fmt.Sprint("uid ", os.Getuid()) // as in a container
	if u, err := user.Current(); err == nil {
		name = u.Username
	}
	host, _ := os.Hostname() // the user alone says something
	return name + "@" + host
}

func splitAddresses(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// currentState returns the leader's State, and never an old one.
func currentState(e *env, c *source) (autopilot.State, error) {
	status, err := c.Status(e.ctx)
	if err == nil && status.Notice != "" {
		err = errors.New(status.Notice)
	}
	if err != nil {
		return autopilot.State{}, err
	}
	return *status.State, nil
}

// A source answers the commands that only look. It asks one of our servers or, if a Consul or a
// Vault turns out to be at the address, works the answers out from what that tells.
type source struct {
	ours   operator.Client
	theirs *foreign.Client

	// The last that theirs has told.
	report *foreign.Report
	config autopilot.Config
}

func (r *remote) source() (*source, error) {
	client, err := r.client()
	return &source{ours: client}, err
}

// ask calls ours, or else theirs once it has a fresh report.
func ask[T any](ctx context.Context, s *source, ours, theirs func() (T, error)) (answer T, err error) {
	if s.theirs == nil {
		answer, err = ours()
		if !errors.As(err, new(*operator.Error)) || errors.Unwrap(err) != nil {
			return answer, err
		}
		s.theirs = foreign.Detect(ctx, s.ours.HTTP, s.ours.URL)
		if s.theirs == nil {
			return answer, err
		}
		if s.theirs.IsVault() {
			s.theirs.Token = cmp.Or(strings.TrimSpace(os.Getenv("VAULT_TOKEN")), s.ours.Token)
		} else {
			s.theirs.Token = cmp.Or(strings.TrimSpace(os.Getenv("CONSUL_HTTP_TOKEN")), s.ours.Token)
		}
	}
	s.report, s.config, err = s.theirs.Fetch(ctx)
	if err != nil {
		return answer, err
	}
	return theirs()
}

func (s *source) Status(ctx context.Context) (operator.Status, error) {
	return ask(ctx, s, func() (operator.Status, error) { return s.ours.Status(ctx) }, func() (operator.Status, error) {
		state, err := s.report.State(s.config)
		cursor := fmt.Sprint(state.Leader, state.Config)
		for _, srv := range state.Servers {
			cursor += fmt.Sprint(srv.Server, srv.Suffrage, srv.Reason, srv.Stable)
		}
		return operator.Status{State: &state, Cursor: fmt.Sprintf("%x", sha256.Sum256([]byte(cursor)))}, err
	})
}

func (s *source) NextStatus(ctx context.Context, last operator.Status, wait time.Duration) (operator.Status, error) {
	if s.theirs == nil {
		return s.ours.NextStatus(ctx, last, wait)
	}
	signal.Sleep(ctx, wait)
	return s.Status(ctx)
}

func (s *source) Config(ctx context.Context) (operator.StoredConfig, error) {
	return ask(ctx, s, func() (operator.StoredConfig, error) { return s.ours.Config(ctx) },
		func() (operator.StoredConfig, error) { return operator.StoredConfig{Config: s.config}, nil })
}

func (s *source) Forecast(ctx context.Context, w autopilot.WhatIf) (autopilot.Outlook, error) {
	return ask(ctx, s, func() (autopilot.Outlook, error) { return s.ours.Forecast(ctx, w) }, func() (_ autopilot.Outlook, err error) {
		w.Stop, err = s.members(w.Stop)
		if err != nil {
			return autopilot.Outlook{}, err
		}
		return s.report.Forecast(s.config, w)
	})
}

func (s *source) SafeToStop(ctx context.Context, ids ...raft.ServerID) (operator.Verdict, error) {
	return ask(ctx, s, func() (operator.Verdict, error) { return s.ours.SafeToStop(ctx, ids...) }, func() (v operator.Verdict, err error) {
		ids, err = s.members(ids)
		if err != nil {
			return v, err
		}
		state, err := s.report.State(s.config)
		if err == nil {
			v.Safe, v.Reason = state.SafeToStop(ids...)
		}
		return v, err
	})
}

// members returns the IDs of servers of the report, given by ID or by name.
func (s *source) members(names []raft.ServerID) (ids []raft.ServerID, err error) {
	for _, name := range names {
		id, found := s.report.Resolve(name)
		if !found {
			return nil, &operator.Error{StatusCode: http.StatusNotFound, Message: fmt.Sprintf("%s has no server %q", s.report.Product(), name)}
		}
		ids = append(ids, id)
	}
	return ids, nil
}

// caveats go with every answer about a Consul or a Vault.
type caveats struct {
	Source string   `json:"source,omitempty"`
	Notes  []string `json:"notes,omitempty"`
}

func (s *source) caveats() caveats {
	if s.report == nil {
		return caveats{}
	}
	return caveats{s.report.Product(), s.report.Notes(s.config, true)}
}

func (c caveats) write(w *bytes.Buffer) {
	writeSection(w, "Read from "+c.Source, sentences(c.Notes))
}
