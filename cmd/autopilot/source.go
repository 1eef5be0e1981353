package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/foreign"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/operator"
)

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
