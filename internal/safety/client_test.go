package safety_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/faultplan"
)

// A client writes through whoever leads, at a steady rate: it does not wait for one write before the next.
type client struct {
	began   time.Time
	stopped atomic.Bool
	next    atomic.Int64

	mu           sync.Mutex
	acknowledged []string
	times        []time.Time
	newest       position // of an acknowledged write
}

// startClient also starts 30 that write again as soon as they have an answer, if the schedule is saturated.
func (s *simulation) startClient() *client {
	c := &client{began: s.start.Add(s.Idle), newest: position{1, 1}} // the first configuration must survive too
	s.t.Cleanup(func() { c.stopped.Store(true) })
	go func() {
		for time.Sleep(time.Until(c.began)); !c.stopped.Load(); time.Sleep(s.WriteEvery) {
			go c.write(s)
		}
	}()
	for i := 0; s.Saturated && i < 30; i++ {
		go func() {
			for !c.stopped.Load() {
				if !c.write(s) {
					time.Sleep(s.WriteEvery)
				}
			}
		}()
	}
	return c
}

// write goes to the latest leader. Among wiped voters it goes to any server that takes itself for one, be it deposed.
func (c *client) write(s *simulation) bool {
	number, n := c.next.Add(1), s.leader()
	if leaders := s.leaders(); s.Family == faultplan.WipedVoters && len(leaders) > 0 {
		n = leaders[int(number)%len(leaders)]
	}
	if n == nil {
		return false
	}
	command, term := fmt.Sprint(number), n.Raft.CurrentTerm()
	f := n.Raft.Apply([]byte(command), time.Second)
	if f.Error() != nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.acknowledged, c.times = append(c.acknowledged, command), append(c.times, time.Now())
	c.newest = position{max(c.newest.term, term), max(c.newest.index, f.Index())}
	return true
}

func (c *client) acknowledgedWrites() (commands []string, newest position) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.acknowledged), c.newest
}

// waitingSince returns since when the client has tried in vain.
func (c *client) waitingSince() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.times) == 0 {
		return c.began
	}
	return c.times[len(c.times)-1]
}

// An outage is what a run leaves to be compared.
type outage struct {
	seconds map[int]excuse // those without a write
	// withMajority counts those throughout which a majority of the voters could store, apply and reach
	// one of them, however slowly.
	withMajority int
	displaced    []time.Duration // the times of the events that took a disk or an address
	trace        string
}

// second returns the whole seconds for which the client has been writing.
func (c *client) second(at time.Time) int { return int(at.Sub(c.began) / time.Second) }

// watchMajority notes the seconds in which there is no working majority.
func (s *simulation) watchMajority() {
	if leader := s.leader(); leader != nil {
		s.members = membersOf(leader)
	}
	if now := time.Now(); !now.Before(s.client.began) && !s.works(s.members, s.truth.inForce(), noStores|stuckFSM) {
		s.hopeless[s.client.second(now)] = true
	}
}

// outage counts the whole seconds so far in which the client wrote, and no write was acknowledged.
func (s *simulation) outage() outage {
	s.mu.Lock()
	o := outage{seconds: map[int]excuse{}, displaced: slices.Clone(s.taken), trace: strings.Join(s.trace, "\n")}
	s.mu.Unlock()
	c := s.client
	c.mu.Lock()
	defer c.mu.Unlock()
	served := map[int]bool{}
	for _, at := range c.times {
		served[c.second(at)] = true
	}
	for second := range c.second(time.Now()) {
		if !served[second] {
			o.seconds[second] = s.excuses[second]
			if !s.hopeless[second] {
				o.withMajority++
			}
		}
	}
	return o
}

// checkWrites requires every server to come to have every write that has been acknowledged so far.
func (s *simulation) checkWrites() {
	acknowledged, _ := s.client.acknowledgedWrites()
	s.count("acknowledged writes", len(acknowledged))
	limit := time.Now().Add(toResume)
	for _, id := range s.ids() {
		for lacking := acknowledged; len(lacking) > 0; {
			require.True(s.t, time.Now().Before(limit), "%s lacks the acknowledged writes %v", id, lacking)
			time.Sleep(100 * time.Millisecond)
			applied := map[string]bool{}
			for _, command := range s.c.Node(id).FSM.(*raft.MockFSM).Logs() {
				applied[string(command)] = true
			}
			lacking = slices.DeleteFunc(slices.Clone(acknowledged), func(command string) bool { return applied[command] })
		}
	}
}
