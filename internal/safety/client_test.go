package safety_test

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
)

// A client writes through whoever leads, at a steady rate: it does not wait for one write before the next.
type client struct {
	began time.Time

	mu           sync.Mutex
	acknowledged []string
	times        []time.Time
}

func (s *simulation) startClient() *client {
	ctx, c := s.t.Context(), &client{began: s.start.Add(s.idle)}
	go func() {
		time.Sleep(time.Until(c.began))
		for n := 0; ctx.Err() == nil; n++ {
			go c.write(s, fmt.Sprint(n))
			time.Sleep(s.writeEvery)
		}
	}()
	return c
}

func (c *client) write(s *simulation, command string) {
	if s.c.Apply([]byte(command)) != nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.acknowledged, c.times = append(c.acknowledged, command), append(c.times, time.Now())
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

// An outage counts a run's seconds without writes.
type outage struct {
	seconds int
	// withMajority counts those throughout which a majority of the voters could store, apply and reach
	// one of them, however slowly.
	withMajority int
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
func (s *simulation) outage(end time.Time) (o outage) {
	c := s.client
	c.mu.Lock()
	defer c.mu.Unlock()
	served := map[int]bool{}
	for _, at := range c.times {
		served[c.second(at)] = true
	}
	for second := range c.second(end) {
		if !served[second] {
			o.seconds++
			if !s.hopeless[second] {
				o.withMajority++
			}
		}
	}
	return o
}

// checkWrites requires every server to come to have every write that has been acknowledged so far.
func (s *simulation) checkWrites() {
	s.client.mu.Lock()
	acknowledged := slices.Clone(s.client.acknowledged)
	s.client.mu.Unlock()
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
