//go:build unix

package main

import (
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/ports"
	"github.com/autopilot/autopilot/operator"
)

var runs = flag.Int("runs", 4, "how many clusters to form")

// TestMain makes the test binary a counter when a test starts it as one.
func TestMain(m *testing.M) {
	if os.Getenv("COUNTER_SECRET") == "" {
		_ = flag.Set("test.parallel", "4") // the tests mostly wait; a -parallel that is given still counts
		m.Run()
		return
	}
	go func() { // it must not outlive the test
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(3)
	}()
	main()
}

var free = ports.Range{First: 16000}

type process struct {
	dir, address, http, join string
	cmd                      *exec.Cmd
}

func (p *process) start(t *testing.T) {
	log, err := os.OpenFile(filepath.Join(p.dir, "log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(t, err)
	defer log.Close()
	p.cmd = exec.Command(os.Args[0], "-dir", filepath.Join(p.dir, "data"), "-address", p.address, "-http", p.http, "-join", p.join)
	p.cmd.Env, p.cmd.Stderr = append(os.Environ(), "COUNTER_SECRET=0123456789abcdef0123456789abcdef", "AUTOPILOT_TOKEN=t"), log
	_, err = p.cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, p.cmd.Start())
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
}

func (p *process) log() string {
	text, _ := os.ReadFile(filepath.Join(p.dir, "log"))
	return string(text)
}

// count repeats a request until it is answered.
func (p *process) count(t *testing.T, method string) (count int) {
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		req, _ := http.NewRequestWithContext(t.Context(), method, "http://"+p.http+"/count", nil)
		req.Header.Set("Authorization", "Bearer t")
		resp, err := http.DefaultClient.Do(req)
		require.NoError(c, err)
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body)
		count, err = strconv.Atoi(strings.TrimSpace(string(text)))
		require.NoError(c, err)
	}, time.Minute, 50*time.Millisecond)
	return count
}

// Each crash comes at a line that a server logs as the cluster forms, or a few milliseconds after it.
var moments = []string{"EventMemberJoin", "waiting to bootstrap", "bootstrapped|has an identity", "not bootstrapping", "entering candidate", "entering leader"}

var identityLine = regexp.MustCompile(`has an identity.* identity=(\w+)`)

func TestThreeCountersFormOneClusterInAnyOrderAndThroughCrashes(t *testing.T) {
	for seed := range uint64(*runs) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			random, addresses := rand.New(rand.NewPCG(seed, 0)), []string{free.Next(), free.Next(), free.Next()}
			var all []*process
			for _, i := range random.Perm(3) {
				p := &process{dir: t.TempDir(), address: addresses[i], http: free.Next(), join: strings.Join(addresses, ",")}
				time.Sleep(time.Duration(random.IntN(3)*random.IntN(700)) * time.Millisecond)
				p.start(t)
				all = append(all, p)
				t.Cleanup(func() {
					if p.kill(); t.Failed() {
						t.Log(p.log())
					}
				})
			}
			var crashes sync.WaitGroup
			for _, p := range all {
				moment, delay := regexp.MustCompile(moments[random.IntN(len(moments))]+"|entering leader"), random.IntN(5)*random.IntN(5)
				watched, downtime := all, random.IntN(1500)
				if random.IntN(4) == 0 {
					continue
				}
				crashes.Go(func() {
					assert.Eventually(t, func() bool { return moment.MatchString(watched[0].log() + watched[1].log() + watched[2].log()) }, time.Minute, 5*time.Millisecond)
					time.Sleep(time.Duration(delay) * time.Millisecond)
					p.kill()
					time.Sleep(time.Duration(downtime) * time.Millisecond)
					p.start(t)
				})
			}
			crashes.Wait()

			last, identities := 0, map[string]bool{}
			for _, p := range all {
				count := p.count(t, http.MethodPost)
				require.Greater(t, count, last, "each server adds to the same number")
				last = count
			}
			for _, p := range all {
				assert.Equal(t, last, p.count(t, http.MethodGet))
				require.EventuallyWithT(t, func(c *assert.CollectT) {
					status, err := operator.Client{URL: "http://" + p.http, Token: "t"}.Status(t.Context())
					require.NoError(c, err)
					require.Empty(c, status.Notice)
					require.Len(c, status.State.With(autopilot.Voter), 3)
				}, time.Minute, 50*time.Millisecond)
				for _, identity := range identityLine.FindAllStringSubmatch(p.log(), -1) {
					identities[identity[1]] = true
				}
				assert.NotContains(t, p.log(), "DATA RACE")
			}
			assert.Len(t, identities, 1)
			assert.LessOrEqual(t, strings.Count(all[0].log()+all[1].log()+all[2].log(), "bootstrapped a new cluster"), 1)
		})
	}
}
