package operator

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/autopilot/autopilot/internal/signal"
)

// AnyOf returns a Client for several servers of one cluster. It begins with the first, and stays with a
// server for as long as that serves. A read moves on from a server that is down, hangs or knows no leader.
// A change is sent once, to a server that has just answered. It is refused if the servers are of different clusters.
//
// Each server is asked with its own HTTP and Token, or with the Token of the result if it has none.
// The URL and HTTP of the result stand for all of the servers, so leave them as they are.
func AnyOf(servers ...Client) Client {
	switch len(servers) {
	case 0:
		return Client{URL: anyServer, HTTP: &http.Client{Transport: new(failover)}}
	case 1:
		return servers[0]
	}
	return Client{URL: anyServer, HTTP: &http.Client{
		Transport: &failover{servers: slices.Clone(servers)}, Timeout: servers[0].http().Timeout, CheckRedirect: noRedirect,
	}}
}

// Current returns a Client for only the server that c is using: after a read, the one that gave the
// answer. It is c itself unless c comes from AnyOf.
func (c Client) Current() Client {
	f, several := c.http().Transport.(*failover)
	if !several || len(f.servers) == 0 {
		return c
	}
	server := f.servers[f.current.Load()]
	server.Token, server.Caller = cmp.Or(server.Token, c.Token), cmp.Or(server.Caller, c.Caller)
	return server
}

const (
	// anyServer is the URL of a Client with several servers. A failover replaces it in each request.
	anyServer = "http://servers"
	// probeWait is how long a server may take over a probe before another is preferred.
	probeWait = time.Second
)

// A failover sends each request to one of several servers. It tells a hung server from a slow answer by
// probing it meanwhile. As an http.RoundTripper it also carries what the command line asks a Consul or a Vault.
type failover struct {
	servers []Client
	current atomic.Int64
}

func (f *failover) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	if req.Method == http.MethodGet && len(f.servers) > 0 {
		return f.read(req)
	}
	server, err := f.chooseForChange(req.Context(), req.Header)
	if err != nil {
		return nil, err
	}
	a := f.send(req, server)
	if a.err != nil {
		return nil, fmt.Errorf("%w; the change may have been made, so look before you repeat it", a.err)
	}
	return a.resp.Response, nil
}

// chooseForChange is choose for a request that is sent once. After a recovery, the usual addresses may lead to two clusters.
func (f *failover) chooseForChange(ctx context.Context, header http.Header) (int, error) {
	if len(f.servers) == 0 {
		return 0, errors.New("none was given")
	}
	checked := make(chan error, 1)
	go func() { checked <- f.checkOneCluster(ctx, header) }()
	server, err := f.choose(ctx, header, nil)
	return server, cmp.Or(<-checked, err)
}

// CheckOneCluster returns an error if the servers of a Client from AnyOf are of different clusters, as a change would.
// It leaves out a server that does not answer within a second.
func (c Client) CheckOneCluster(ctx context.Context) error {
	if f, several := c.http().Transport.(*failover); several {
		return f.checkOneCluster(ctx, c.header())
	}
	return nil
}

func (f *failover) checkOneCluster(ctx context.Context, header http.Header) error {
	ctx, cancel := context.WithTimeout(ctx, probeWait)
	defer cancel()
	probes, err := f.probe(ctx, header)
	if err != nil {
		return err
	}
	hosts, leaders := map[string][]string{}, map[string]bool{}
	for range f.servers {
		var s Status
		a := <-probes
		if a.err != nil || json.Unmarshal(a.resp.body, &s) != nil {
			continue
		}
		identity, leader := "", fmt.Sprint("none for ", a.server)
		if s.Standing != nil {
			identity = s.Standing.Identity
		} else if s.State != nil {
			identity, leader = s.State.Identity, fmt.Sprint(s.State.Leader, s.State.Elected.UnixNano())
		}
		if identity != "" {
			hosts[identity], leaders[leader] = append(hosts[identity], f.servers[a.server].host()), true
		}
	}
	if len(hosts) < 2 || len(leaders) < 2 { // one leader may have two names while a cluster is renamed
		return nil
	}
	var groups []string
	for _, identity := range slices.Sorted(maps.Keys(hosts)) {
		groups = append(groups, fmt.Sprintf("%s at %s", identity, strings.Join(slices.Sorted(slices.Values(hosts[identity])), ", ")))
	}
	return fmt.Errorf("the servers are of different clusters: %s. Nothing has been changed; name the servers of one", strings.Join(groups, "; "))
}

// probe asks every server what it knows by itself, which waits for no leader.
func (f *failover) probe(ctx context.Context, header http.Header) (<-chan attempt, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, anyServer+statePath+"?local", http.NoBody)
	if err != nil {
		return nil, err
	}
	req.Header = header.Clone()
	probes := make(chan attempt, len(f.servers))
	for server := range f.servers {
		go func() { probes <- f.send(req, server) }()
	}
	return probes, nil
}

// read repeats a request for as long as there is a better server for it. Any answer is better than none.
func (f *failover) read(req *http.Request) (*http.Response, error) {
	var (
		last attempt
		// A server whose mirror is fresh may yet fail to give the State, which another then must be asked for.
		shown = map[int]fitness{}
	)
	for tries := len(f.servers); ; tries-- {
		var a attempt
		if server := int(f.current.Load()); tries > 0 {
			a = f.sendWatched(req, server, shown)
		} else {
			a = f.send(req, server)
		}
		fitness := a.fitness()
		if a.err == nil || last.resp.Response == nil {
			last = a
		}
		if fitness == informed || tries == 0 {
			break
		}
		if a.err != nil && int(f.current.Load()) != a.server { // another was chosen meanwhile
			continue
		}
		if a.err == nil && strings.HasSuffix(req.URL.Path, statePath) {
			shown[a.server] = fitness
		}
		better, err := f.choose(req.Context(), req.Header, shown)
		if err != nil && last.err != nil {
			return nil, err
		}
		if err != nil || better == a.server && a.err == nil {
			break
		}
	}
	if last.err == nil {
		f.current.Store(int64(last.server))
	}
	return last.resp.Response, last.err
}

// sendWatched gives up on a server as soon as another is chosen.
func (f *failover) sendWatched(req *http.Request, server int, shown map[int]fitness) attempt {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, cancel := context.WithCancel(req.Context())
	defer cancel()
	watching.Go(func() {
		for signal.Sleep(ctx, probeWait) {
			if better, err := f.choose(ctx, req.Header, shown); err == nil && better != server {
				cancel()
			}
		}
	})
	return f.send(req.WithContext(ctx), server)
}

const statePath = "/v1/autopilot/state"

// choose probes every server, and makes the fittest the current one.
// No server counts as fitter than it has shown itself to be.
func (f *failover) choose(ctx context.Context, header http.Header, shown map[int]fitness) (int, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	probes, err := f.probe(ctx, header)
	if err != nil {
		return 0, err
	}

	var (
		last, best, bestFitness = int(f.current.Load()), 0, silent
		lastHeard, late         bool
		errs                    = make([]error, len(f.servers))
		timeout                 = time.After(probeWait)
	)
	for pending := len(f.servers); pending > 0 && (bestFitness != informed || !lastHeard) && (bestFitness == silent || !late); {
		select {
		case <-timeout:
			late = true
		case a := <-probes:
			pending, lastHeard, errs[a.server] = pending-1, lastHeard || a.server == last, a.err
			fitness := min(a.fitness(), cmp.Or(shown[a.server], informed))
			if fitness > bestFitness || fitness == bestFitness && a.server == last {
				best, bestFitness = a.server, fitness
			}
		}
	}
	if bestFitness == silent {
		err = errs[0]
		for _, next := range errs[1:] {
			err = fmt.Errorf("%w; %w", err, next)
		}
		return 0, err
	}
	if ctx.Err() == nil { // or the others were cut short
		f.current.Store(int64(best))
	}
	return best, nil
}

// An attempt is the outcome of a request to one server.
type attempt struct {
	server int
	resp   response
	err    error
}

func (f *failover) send(req *http.Request, server int) attempt {
	to := f.servers[server]
	out, err := http.NewRequestWithContext(req.Context(), req.Method, strings.TrimSuffix(to.URL, "/")+req.URL.RequestURI(), req.Body)
	if err != nil {
		return attempt{server: server, err: err}
	}
	out.Header, out.ContentLength = req.Header.Clone(), req.ContentLength
	resp, err := to.send(out)
	if err != nil {
		return attempt{server: server, err: fmt.Errorf("%s: %w", out.URL.Host, err)}
	}
	resp.Body = io.NopCloser(bytes.NewReader(resp.body))
	return attempt{server: server, resp: resp}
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

func (a attempt) fitness() fitness {
	var status struct {
		Notice   string
		Standing struct{ Reason string }
	}
	switch {
	case a.err != nil:
		return silent
	case a.resp.StatusCode != http.StatusOK, json.Unmarshal(a.resp.body, &status) != nil:
		return refuses
	case status.Notice == "":
		return informed
	case status.Standing.Reason == "":
		return follows
	default:
		return leaderless
	}
}
