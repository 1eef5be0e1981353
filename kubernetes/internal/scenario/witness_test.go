//go:build linux

package scenario

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// A witness writes steadily, and notes whenever less than a majority of the voters runs.
type witness struct {
	*world

	mu           sync.Mutex
	acknowledged []string        // keys, each of which is its own value
	voters       []raft.ServerID // as a leader last told
	minority     string          // the first time that no majority ran
	stops        []stop
	lastWrite    time.Time
	longestGap   time.Duration
}

// A stop is a server as the leader saw it when the kubelet was about to signal it.
type stop struct {
	id          raft.ServerID
	seen        bool // a leader answered
	led, member bool
}

// Like a kubelet, it does not verify the certificates of what it probes.
var web = &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{MaxIdleConnsPerHost: 16, IdleConnTimeout: 10 * time.Second, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}

// request returns the status 0 if there is no answer.
func request(ctx context.Context, method, url, body string, token ...string) (status int, answer string) {
	r, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	for _, token := range token {
		r.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := web.Do(r)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err.Error()
	}
	return response.StatusCode, string(text)
}

// url is where clients reach a server: over HTTPS, unless it is of the last release.
func (s sandbox) url() string {
	if imageOf(&s) != plane.path("image") {
		return "http://" + s.ip + ":8500"
	}
	return "https://" + s.ip + ":8501"
}

// key tries each server, and returns the first answer that is about the key.
func (w *world) key(ctx context.Context, method, key, value string) (status int, answer string) {
	for _, s := range w.kubelet.live("kv") {
		if s.id == "" {
			continue
		}
		status, answer = request(ctx, method, s.url()+"/kv/"+key, value, w.token)
		if status/100 == 2 || status == http.StatusNotFound {
			break
		}
	}
	return status, answer
}

// leader returns the leader's State, and a server that reaches it.
func (w *world) leader(ctx context.Context) (autopilot.State, operator.Client, error) {
	err := errors.New("no server runs")
	for _, s := range w.kubelet.live("kv") {
		if s.id == "" {
			continue
		}
		client := operator.Client{URL: s.url(), Token: w.token, HTTP: web}
		var status operator.Status
		status, err = client.Status(ctx)
		if err == nil && status.Notice == "" {
			return *status.State, client, nil
		} else if err == nil {
			err = fmt.Errorf("%s: %s", s.pod.Name, status.Notice)
		}
	}
	return autopilot.State{}, operator.Client{}, err
}

// running returns the servers that run, and have not been told to stop.
func (w *world) running() (ids []raft.ServerID) {
	for _, s := range w.kubelet.live("kv") {
		if s.id != "" {
			ids = append(ids, s.id)
		}
	}
	return ids
}

func (w *witness) write(ctx context.Context) {
	for n := 0; ctx.Err() == nil; n++ {
		key := fmt.Sprint("key", n)
		if status, _ := w.key(ctx, http.MethodPut, key, key); status/100 == 2 {
			w.mu.Lock()
			w.acknowledged = append(w.acknowledged, key)
			if now := time.Now(); !w.lastWrite.IsZero() {
				w.longestGap = max(w.longestGap, now.Sub(w.lastWrite))
			}
			w.lastWrite = time.Now()
			w.mu.Unlock()
		}
		time.Sleep(100 * time.Millisecond)
	}
}

func (w *witness) watch(ctx context.Context) {
	for pause(ctx) {
		w.count(ctx)
	}
}

// count takes a voter for running if it ran just before the leader named it, or just after.
func (w *witness) count(ctx context.Context) autopilot.State {
	running := w.running()
	state, _, err := w.leader(ctx)
	running = append(running, w.running()...)
	w.mu.Lock()
	defer w.mu.Unlock()
	if err == nil {
		w.voters = state.With(autopilot.Voter)
	}
	up := slices.DeleteFunc(slices.Clone(w.voters), func(id raft.ServerID) bool { return !slices.Contains(running, id) })
	if len(w.voters) > 0 && 2*len(up) <= len(w.voters) && w.minority == "" && ctx.Err() == nil {
		w.minority = fmt.Sprintf("at %s the voters were %s, of which %s ran", time.Now().Format(time.StampMilli), w.voters, up)
	}
	return state
}

// stopping is called before each SIGTERM, so that no loss of the majority is too short to be seen.
func (w *witness) stopping(ctx context.Context, id raft.ServerID) {
	if id == "" {
		return
	}
	state := w.count(ctx)
	for began := time.Now(); state.Leader == "" && len(w.running()) > 0 && time.Since(began) < 20*time.Second && pause(ctx); {
		state = w.count(ctx)
	}
	srv, _ := state.Server(id)
	// Nothing can keep a server from winning an election after it has been let go.
	electedSince := slices.ContainsFunc(state.Config.Reserved, func(r autopilot.Reservation) bool {
		return r.ID == id && state.Elected.After(r.Until.Add(-10*time.Minute))
	})
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stops = append(w.stops, stop{id, state.Leader != "", state.Leader == id && !electedSince, srv.Suffrage == autopilot.Voter || srv.Suffrage == autopilot.NonVoter})
}

func (w *witness) seen() (acknowledged []string, minority string, stops []stop) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.acknowledged), w.minority, slices.Clone(w.stops)
}

// requireWritesKept waits for new writes, and reads back every one that has been acknowledged.
func (w *world) requireWritesKept() {
	w.t.Helper()
	before, _, _ := w.witness.seen()
	var keys []string
	w.await("writes are acknowledged", func(c *assert.CollectT) {
		keys, _, _ = w.witness.seen()
		assert.Greater(c, len(keys), len(before)+1)
	})
	ctx, cancel := context.WithTimeout(w.t.Context(), patience)
	defer cancel()
	var readers sync.WaitGroup
	for some := range slices.Chunk(keys, 1+len(keys)/8) {
		readers.Go(func() {
			for _, key := range some {
				status, value := w.key(ctx, http.MethodGet, key, "")
				for status != http.StatusOK && status != http.StatusNotFound && pause(ctx) {
					status, value = w.key(ctx, http.MethodGet, key, "")
				}
				if !assert.Equal(w.t, key, value, "status %d", status) {
					return
				}
			}
		})
	}
	readers.Wait()
	w.t.Logf("%d acknowledged writes have been read back", len(keys))
}

func (w *world) requireNoHarm() {
	w.t.Helper()
	w.requireWritesKept()
	_, minority, _ := w.witness.seen()
	require.Empty(w.t, minority)
}

// requireQuorumLost shows that the witness sees what it is there to see.
func (w *world) requireQuorumLost() {
	w.t.Helper()
	w.await("the quorum is lost", func(c *assert.CollectT) {
		_, minority, _ := w.witness.seen()
		require.NotEmpty(c, minority)
		_, _, err := w.leader(w.t.Context())
		require.Error(c, err)
		status, _ := w.key(w.t.Context(), http.MethodPut, "late", "late")
		assert.Equal(c, http.StatusServiceUnavailable, status)
	})
}
