package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/operator"
)

const (
	// anyServer is the URL of a client with several addresses. A failover replaces it in each request.
	anyServer = "http://servers"
	// patience is how long a server may take over a probe before another is preferred.
	patience = time.Second
)

// A failover is an http.RoundTripper for several servers of one cluster. It stays with one for as
// long as that serves, and tells a hung server from a slow answer by probing it meanwhile.
type failover struct {
	urls    []string
	client  *http.Client
	current atomic.Int64
}

func (f *failover) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	if req.Method == http.MethodGet {
		return f.read(req)
	}
	// A change is sent once, so the server is chosen first.
	server, err := f.choose(req.Context(), req.Header)
	if err != nil {
		return nil, err
	}
	a := f.send(req, server)
	if a.err != nil {
		return nil, fmt.Errorf("%w; the change may have been made, so look before you repeat it", a.err)
	}
	return a.resp, nil
}

// read repeats a request for as long as there is a better server for it.
func (f *failover) read(req *http.Request) (*http.Response, error) {
	for range f.urls {
		server := int(f.current.Load())
		a := f.sendWatched(req, server)
		if a.fitness() == informed {
			return a.resp, nil
		}
		if better, err := f.choose(req.Context(), req.Header); err != nil {
			return nil, err
		} else if better == server && a.err == nil {
			return a.resp, nil
		}
	}
	a := f.send(req, int(f.current.Load()))
	return a.resp, a.err
}

// sendWatched gives up on a server as soon as another is chosen.
func (f *failover) sendWatched(req *http.Request, server int) reply {
	ctx, cancel := context.WithCancel(req.Context())
	defer cancel()
	go func() {
		for signal.Sleep(ctx, patience) {
			if better, err := f.choose(ctx, req.Header); err == nil && better != server {
				cancel()
			}
		}
	}()
	return f.send(req.WithContext(ctx), server)
}

// choose probes every server, and makes the fittest the current one. The probe waits for no leader.
func (f *failover) choose(ctx context.Context, header http.Header) (int, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	probe, err := http.NewRequestWithContext(ctx, http.MethodGet, anyServer+"/v1/autopilot/state?local", nil)
	if err != nil {
		return 0, err
	}
	probe.Header = header.Clone()
	replies := make(chan reply, len(f.urls))
	for server := range f.urls {
		go func() { replies <- f.send(probe, server) }()
	}

	var (
		last, best, bestFitness = int(f.current.Load()), 0, silent
		lastHeard, late         bool
		failures                = make([]string, len(f.urls))
		timeout                 = time.After(patience)
	)
	for pending := len(f.urls); pending > 0 && (bestFitness != informed || !lastHeard) && (bestFitness == silent || !late); {
		select {
		case <-timeout:
			late = true
		case a := <-replies:
			pending, lastHeard = pending-1, lastHeard || a.server == last
			if fitness := a.fitness(); a.err != nil {
				failures[a.server] = a.err.Error()
			} else if fitness > bestFitness || fitness == bestFitness && a.server == last {
				best, bestFitness = a.server, fitness
			}
		}
	}
	if bestFitness == silent {
		return 0, errors.New(strings.Join(failures, "; "))
	}
	if ctx.Err() == nil { // or the others were cut short
		f.current.Store(int64(best))
	}
	return best, nil
}

// A reply has been read whole, as a server can hang in the middle of one.
type reply struct {
	server int
	resp   *http.Response
	body   []byte
	err    error
}

func (f *failover) send(req *http.Request, server int) reply {
	a := reply{server: server}
	out, err := http.NewRequestWithContext(req.Context(), req.Method, strings.TrimSuffix(f.urls[server], "/")+req.URL.RequestURI(), req.Body)
	a.err = err
	if err != nil {
		return a
	}
	out.Header, out.ContentLength = req.Header.Clone(), req.ContentLength
	resp, err := f.client.Do(out)
	if err == nil {
		a.body, err = io.ReadAll(resp.Body)
		resp.Body.Close()
		a.resp, resp.Body = resp, io.NopCloser(bytes.NewReader(a.body))
	}
	if withURL := new(url.Error); errors.As(err, &withURL) {
		err = withURL.Err
	}
	if err != nil {
		return reply{server: server, err: fmt.Errorf("%s: %w", out.URL.Host, err)}
	}
	return a
}

// A fitness is how well a server can serve, by one of its answers.
type fitness int

const (
	silent     fitness = iota
	refuses            // as a Consul or a Vault does with our routes
	leaderless         // it still tells what it knows by itself
	follows            // raft knows a leader, whose State has not come
	informed
)

func (a reply) fitness() fitness {
	var status struct {
		Notice   string
		Standing *struct{ Reason string }
	}
	switch {
	case a.err != nil:
		return silent
	case a.resp.StatusCode != http.StatusOK:
		return refuses
	case json.Unmarshal(a.body, &status) != nil:
		return refuses
	case status.Notice == "":
		return informed
	case status.Standing != nil && status.Standing.Reason == "":
		return follows
	default:
		return leaderless
	}
}

// useAll has a client go to whichever of the URLs serves.
func useAll(c *operator.Client, urls []string) {
	c.URL, c.HTTP = anyServer, &http.Client{Timeout: c.HTTP.Timeout, CheckRedirect: c.HTTP.CheckRedirect, Transport: &failover{urls: urls, client: c.HTTP}}
}
