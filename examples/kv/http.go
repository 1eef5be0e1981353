package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/hashicorp/raft"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/autopilot/autopilot/metrics"
	"github.com/autopilot/autopilot/route"
)

const (
	maxKey   = 1 << 10
	maxValue = 1 << 20

	requestTimeout = 5 * time.Second
	// forwardedHeader marks a request that a follower has passed on. It is never passed on again.
	forwardedHeader = "Kv-Forwarded"
)

func (s *server) routes(serving context.Context) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", http.RedirectHandler("/ui", http.StatusFound))
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) { reply(w, http.StatusOK, "alive") })
	mux.HandleFunc("GET /readyz", s.serveReady)
	mux.HandleFunc("GET /standing", s.serveStanding)
	mux.HandleFunc("POST /leave", s.serveLeave)
	mux.Handle("/instances/", http.StripPrefix("/instances", route.NewHandler(s.feed)))
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(s.pilot, ""))
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancel(r.Context()) // a long poll must not hold up the shutdown
		defer cancel()
		defer context.AfterFunc(serving, cancel)()
		s.operator.ServeHTTP(w, r.WithContext(ctx))
	})
	return http.NewCrossOriginProtection().Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// Keys bypass the mux, which would redirect one with // or .. in it to another.
		if key, ok := strings.CutPrefix(r.URL.Path, "/kv/"); ok {
			s.serveKey(w, r, key)
		} else {
			mux.ServeHTTP(w, r)
		}
	}))
}

// reply sends one line of plain text.
func reply(w http.ResponseWriter, status int, text string) { http.Error(w, text, status) }

// An operation is a client's request for one key.
type operation struct {
	method string
	entry
}

// errNotApplied marks a failure after which the operation has certainly not taken effect.
var errNotApplied = errors.New("not applied")

func (s *server) serveKey(w http.ResponseWriter, r *http.Request, key string) {
	value, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxValue))
	switch {
	case r.Method != http.MethodGet && r.Method != http.MethodPut && r.Method != http.MethodDelete:
		w.Header().Set("Allow", "GET, PUT, DELETE")
		reply(w, http.StatusMethodNotAllowed, "use GET, PUT or DELETE")
	case key == "" || len(key) > maxKey || !utf8.ValidString(key):
		reply(w, http.StatusBadRequest, "a key is 1 to 1024 bytes of UTF-8")
	case errors.As(err, new(*http.MaxBytesError)):
		reply(w, http.StatusRequestEntityTooLarge, "a value is at most 1 MiB")
	case err != nil:
		reply(w, http.StatusBadRequest, "reading the value: "+err.Error())
	default:
		s.perform(w, r, operation{r.Method, entry{key, value}})
	}
}

// perform rides out an election by trying again for as long as that is safe.
func (s *server) perform(w http.ResponseWriter, r *http.Request, op operation) {
	ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
	defer cancel()
	forwarded := r.Header.Get(forwardedHeader) != ""
	for {
		var err error
		if s.raft.State() == raft.Leader || forwarded {
			err = s.lead(ctx, w, op)
		} else {
			err = s.forward(ctx, w, op)
		}
		switch {
		case err == nil:
		case !errors.Is(err, errNotApplied) && op.method != http.MethodGet:
			reply(w, http.StatusGatewayTimeout, "the write may or may not be applied: "+err.Error())
		case !forwarded && sleep(ctx, 50*time.Millisecond):
			continue
		default:
			reply(w, http.StatusServiceUnavailable, err.Error())
		}
		return
	}
}

func (s *server) lead(ctx context.Context, w http.ResponseWriter, op operation) (err error) {
	switch op.method {
	case http.MethodPut:
		_, err = s.apply(ctx, command{Op: opPut, entry: op.entry})
	case http.MethodDelete:
		_, err = s.apply(ctx, command{Op: opDelete, entry: entry{Key: op.Key}})
	default:
		// A barrier proves that this server still leads, and that its FSM has every earlier write.
		err = await(ctx, s.raft.Barrier(time.Second))
	}
	switch {
	case errors.Is(err, raft.ErrNotLeader), errors.Is(err, raft.ErrLeadershipTransferInProgress), errors.Is(err, raft.ErrEnqueueTimeout):
		return fmt.Errorf("%w: %w", errNotApplied, err)
	case err != nil:
		return err
	case op.method != http.MethodGet:
		w.WriteHeader(http.StatusNoContent)
	default:
		if value, found := s.fsm.get(op.Key); found {
			send(w, http.StatusOK, "application/octet-stream", value)
		} else {
			reply(w, http.StatusNotFound, "no such key")
		}
	}
	return nil
}

func (s *server) forward(ctx context.Context, w http.ResponseWriter, op operation) error {
	_, leader := s.raft.LeaderWithID()
	if leader == "" {
		return fmt.Errorf("%w: no leader is known", errNotApplied)
	}
	base, err := s.urlOf(leader)
	if err != nil {
		return fmt.Errorf("%w: %w", errNotApplied, err)
	}
	req, err := http.NewRequestWithContext(ctx, op.method, base+"/kv/"+url.PathEscape(op.Key), bytes.NewReader(op.Value))
	if err != nil {
		return fmt.Errorf("%w: %w", errNotApplied, err)
	}
	req.Header.Set(forwardedHeader, "1")
	resp, err := s.client.Do(req)
	if dial := new(net.OpError); errors.As(err, &dial) && dial.Op == "dial" {
		return fmt.Errorf("%w: %w", errNotApplied, err)
	} else if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxValue))
	if err != nil {
		return err
	}
	if resp.StatusCode == http.StatusServiceUnavailable {
		return fmt.Errorf("%w: %q does not take requests just now", errNotApplied, leader)
	}
	send(w, resp.StatusCode, resp.Header.Get("Content-Type"), body)
	return nil
}

func send(w http.ResponseWriter, status int, contentType string, body []byte) {
	if contentType != "" {
		w.Header().Set("Content-Type", contentType)
	}
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(status)
	_, _ = w.Write(body) // the client has gone
}
