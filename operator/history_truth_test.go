package operator_test

import (
	"errors"
	"flag"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/internal/testkit/faultplan"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

var nights = flag.Uint64("nights", 12, "how many seeded schedules of faults to hold the history against")

// A truth is what the simulator knows of a night by itself: its own faults, and each raft's state.
type truth struct {
	*night
	ids      []raft.ServerID
	instants []instant
	starts   map[raft.ServerID][]time.Time

	mu      sync.Mutex
	faults  map[raft.ServerID]string // "frozen", "full" or "hung"
	elected map[uint64]election
}

type election struct {
	id raft.ServerID
	at time.Time
}

type instant struct {
	at      time.Time
	leader  raft.ServerID // that a majority follows and is connected to
	servers map[raft.ServerID]fact
}

type fact struct {
	up, knowsLeader bool
	fault           string
	follows         bool // it is connected to the leader, and in its term
	reaches         []raft.ServerID
}

const tick = 50 * time.Millisecond

// from carries the requests of one server, over the same network as raft's calls.
type from struct {
	*truth
	id raft.ServerID
}

func (f from) RoundTrip(r *http.Request) (*http.Response, error) {
	to := raft.ServerID(r.URL.Host)
	if f.Connected(f.id, to) {
		var resp *http.Response
		err := signal.Abandonable(r.Context(), func(f func()) { go f() }, func() (err error) { // the other may freeze meanwhile
			resp, err = f.night.RoundTrip(r) //nolint:bodyclose // it is returned
			return err
		})
		if err != nil {
			return nil, err
		} else if f.Connected(f.id, to) {
			return resp, nil
		}
	}
	select {
	case <-time.After(time.Second):
	case <-r.Context().Done():
	}
	return nil, errors.New("no route")
}

func (w *truth) start(id raft.ServerID) {
	r := w.Node(id).Raft
	r.RegisterObserver(raft.NewObserver(nil, false, func(o *raft.Observation) bool {
		if o.Data == raft.Leader {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.elected[r.CurrentTerm()] = election{id, time.Now()}
		}
		return false
	}))
	w.starts[id] = append(w.starts[id], time.Now())
	w.serveThrough(id, from{w, id})
}

func (w *truth) fault(id raft.ServerID) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.faults[id]
}

func (w *truth) setFault(id raft.ServerID, fault string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.faults[id] = fault
}

// pass lets time go by, and notes each instant.
func (w *truth) pass(d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end); {
		time.Sleep(tick)
		now := instant{at: time.Now(), servers: map[raft.ServerID]fact{}}
		reached := map[raft.ServerID][]raft.ServerID{}
		for _, id := range w.ids {
			reached[id] = slices.DeleteFunc(slices.Clone(w.ids), func(other raft.ServerID) bool { return !w.Connected(id, other) })
		}
		follows := func(id, leader raft.ServerID) bool {
			return slices.Contains(reached[leader], id) && w.Node(id).Raft.CurrentTerm() == w.Node(leader).Raft.CurrentTerm()
		}
		for _, id := range w.ids {
			followers := slices.DeleteFunc(slices.Clone(w.ids), func(other raft.ServerID) bool { return !follows(other, id) })
			if w.Node(id).Raft.State() == raft.Leader && 2*len(followers) > len(w.ids) {
				now.leader = id
			}
		}
		for _, id := range w.ids {
			_, known := w.Node(id).Raft.LeaderWithID()
			now.servers[id] = fact{w.Node(id).Up(), known != "", w.fault(id), now.leader != "" && follows(id, now.leader), reached[id]}
		}
		if w.instants = append(w.instants, now); len(w.instants)%10 == 0 {
			w.checkReasons(now)
		}
	}
}

// ever reports whether something held at any instant between two times.
func (w *truth) ever(from, to time.Time, held func(instant) bool) bool {
	first, _ := slices.BinarySearchFunc(w.instants, from, func(i instant, t time.Time) int { return i.at.Compare(t) })
	for _, i := range w.instants[first:] {
		if i.at.After(to) {
			break
		} else if held(i) {
			return true
		}
	}
	return false
}

func (w *truth) checkReasons(now instant) {
	for id, f := range now.servers {
		if !f.up || f.fault == "frozen" || f.knowsLeader {
			continue
		}
		s := w.Node(id).Autopilot.Standing()
		if s.Reason == "" { // it has only just found one
			continue
		}
		lately := func(d time.Duration, held func(fact) bool) bool {
			return w.ever(now.at.Add(-d), now.at, func(i instant) bool { return held(i.servers[id]) })
		}
		check := func(holds bool, what string) { assert.True(w.t, holds, "%s: at %s %s says %+v", what, now.at, id, s) }
		for _, other := range s.Unreachable {
			// A call may have waited ten seconds, and a disk that hangs answers none.
			check(w.ever(now.at.Add(-25*time.Second), now.at, func(i instant) bool {
				return !slices.Contains(i.servers[id].reaches, other) || i.servers[other].fault == "hung" || i.servers[id].fault == "hung"
			}), "it could reach "+string(other))
		}
		check(!strings.Contains(s.Reason, "store fails") || lately(16*time.Second, func(f fact) bool { return f.fault == "full" }), "its store has not failed")
		check(!strings.Contains(s.Reason, "hangs") || f.fault == "hung", "its store does not hang")
		check(!s.Empty && len(s.EmptyVoters) == 0 && !strings.Contains(s.Reason, "won no election"), "nobody is empty, and it may have won")
		check(!s.QuorumLost || !lately(3800*time.Millisecond, func(f fact) bool { return f.knowsLeader && f.up && f.fault != "frozen" }), "it had a leader a moment ago")
		w.mu.Lock()
		last := w.elected[s.Term]
		w.mu.Unlock()
		justWon := last.id == id && now.at.Sub(last.at) < 10*time.Second
		if fullSince := !lately(now.at.Sub(last.at)+2*tick, func(f fact) bool { return f.fault != "full" || !f.up }); justWon && fullSince {
			check(strings.Contains(s.Reason, "no space"), "its store has failed")
		} else if !justWon {
			check(s.QuorumLost || lately(4500*time.Millisecond, func(f fact) bool { return f.knowsLeader || !f.up || f.fault != "" }), "it has long had no leader")
		}
	}
}

// inTrouble reports whether a leader that a majority followed could have found fault with a server between two times.
// One that is back needs a moment to catch up.
func (w *truth) inTrouble(id raft.ServerID, e operator.Event) bool {
	return w.ever(e.Since.Add(-2*time.Second), e.Time, func(i instant) bool {
		f := i.servers[id]
		return (i.leader == e.Recorder || i.at.Before(e.Since) && (!f.up || f.fault == "full" || f.fault == "hung")) && (!f.follows || f.fault != "")
	})
}

func (w *truth) checkEvent(e operator.Event) {
	check := func(holds bool, what string) { assert.True(w.t, holds, "%s: %+v", what, e) }
	led := func(i instant) bool { return i.leader != "" }
	switch {
	case e.Kind == operator.EventStart:
		check(slices.ContainsFunc(w.starts[e.Servers[0]], e.Time.Equal), "it did not start then")
	case e.Time.Before(w.instants[0].at):
	case e.Kind == operator.EventLeader:
		check(w.elected[e.Term].id == e.Servers[0], "it was not elected")
	case e.Kind == operator.EventOutage:
		// A server learns of its leader twice a second, and stores that once a second.
		const blur = 2 * time.Second
		check(!w.ever(e.Since.Add(blur), e.Time.Add(-blur/4), func(i instant) bool { return led(i) && w.lasts(i) }), "there was a leader")
		check(strings.Contains(e.Summary, "at least") || w.ever(e.Since.Add(-blur), e.Since.Add(blur), led) || w.electedAbout(e.Since), "it began earlier")
	case e.Kind == operator.EventNoLeader && !e.Ended:
		check(!w.ever(e.Since.Add(3*tick), e.Time.Add(-3*tick), func(i instant) bool {
			f := i.servers[e.Recorder]
			return f.knowsLeader && f.fault != "frozen" && w.lasts(i) && led(i)
		}), "it knew of one")
	case e.Kind == operator.EventUnhealthy || e.Kind == operator.EventRisk || e.Kind == operator.EventHold:
		check(w.ever(e.Time.Add(-time.Second), e.Time.Add(tick), func(i instant) bool { return i.leader == e.Recorder }) || w.electedAbout(e.Time), "no majority followed its recorder")
		troubled := slices.DeleteFunc(slices.Clone(w.ids), func(id raft.ServerID) bool { return !w.inTrouble(id, e) })
		switch {
		case e.Kind == operator.EventUnhealthy && e.Ended:
			check(w.ever(e.Time.Add(-time.Second), e.Time.Add(tick), func(i instant) bool { return i.servers[e.Servers[0]].follows }) || w.electedAbout(e.Time), "it was not back")
		case e.Kind == operator.EventUnhealthy:
			check(slices.Contains(troubled, e.Servers[0]), "nothing was wrong with it")
		case e.Kind == operator.EventRisk && !e.Ended:
			check(len(troubled) >= len(w.ids)/2 && (len(troubled) > len(w.ids)/2 || !strings.Contains(e.Reason, "no majority")), "too few were in trouble")
		}
	}
}

// lasts reports whether the leader of an instant went on to lead for long enough that the others could ask for its State.
func (w *truth) lasts(at instant) bool {
	return !w.ever(at.at, at.at.Add(time.Second), func(i instant) bool { return i.leader != at.leader })
}

// electedAbout is for a leader that a full disk ends between two instants.
func (w *truth) electedAbout(at time.Time) bool {
	for _, e := range w.elected {
		if at.Sub(e.at).Abs() <= 4*tick {
			return true
		}
	}
	return false
}

// checkOutages finds each time of over five seconds in which nobody led or was elected.
func (w *truth) checkOutages(events []operator.Event) (outages int) {
	began := w.instants[0].at
	for _, i := range w.instants {
		if i.leader == "" && !w.electedAbout(i.at) {
			continue
		}
		if i.at.Sub(began) > 5*time.Second {
			outages++
			covers := func(e operator.Event) bool {
				return e.Kind == operator.EventOutage && e.Since.Before(began.Add(2*time.Second)) && !e.Time.Before(i.at.Add(-time.Second))
			}
			// A leader that is gone again at once may not get to record it. The servers' own events then show it.
			shows := func(e operator.Event) bool {
				return (e.Kind == operator.EventNoLeader || e.Kind == operator.EventStart || e.Kind == operator.EventOutage) && e.Since.Before(i.at) && e.Time.After(began)
			}
			brief := w.ever(i.at, i.at.Add(2*time.Second), func(later instant) bool { return later.leader != i.leader || later.leader == "" })
			assert.True(w.t, slices.ContainsFunc(events, covers) || brief && slices.ContainsFunc(events, shows), "the outage from %s to %s is missing", began, i.at)
		}
		began = i.at
	}
	return outages
}

func (w *truth) inflict(d faultplan.Dice) {
	victims, lasts := []raft.ServerID{faultplan.Pick(d, w.ids...)}, time.Duration(faultplan.Pick(d, 300, 700, 3000, 7000, 12000))*time.Millisecond
	switch leader := w.instants[len(w.instants)-1].leader; d.IntN(5) {
	case 0:
		victims = w.ids
	case 1:
		victims = w.ids[:len(w.ids)/2+d.IntN(2)]
	case 2, 3:
		if leader != "" {
			victims = []raft.ServerID{leader}
		}
	}
	kind := faultplan.Pick(d, "kill", "kill", "frozen", "frozen", "partition", "cut", "full", "hung")
	w.t.Logf("%s: %s %s for %s", time.Now().Format(time.StampMilli), kind, victims, lasts)
	switch kind {
	case "kill":
		w.kill(victims...)
		w.pass(lasts)
		for _, id := range victims {
			w.Restart(id)
			w.start(id)
		}
		return
	case "partition":
		w.Partition(victims...)
	case "cut":
		w.Cut(victims[0], faultplan.Pick(d, w.ids...))
	case "full":
		w.FillDisk(victims...)
		_ = w.Node(victims[0]).Raft.Apply(nil, time.Millisecond)
	case "hung":
		w.HangDisk(victims...)
		_ = w.Node(victims[0]).Raft.Apply(nil, time.Millisecond)
	}
	var frozen sync.WaitGroup
	for _, id := range victims {
		if kind != "partition" && kind != "cut" {
			w.setFault(id, kind)
		}
		if kind == "frozen" {
			frozen.Go(func() { w.Freeze(id, lasts+tick/2) })
		}
	}
	synctest.Wait()
	w.pass(lasts)
	frozen.Wait()
	w.Heal()
	w.MendDisk()
	for _, id := range victims {
		w.setFault(id, "")
	}
}

func TestTheHistoryInventsNothingAndMissesNoOutage(t *testing.T) {
	t.Parallel()
	for seed := range *nights {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				d := faultplan.NewDice(seed, 0)
				ids := faultplan.Pick(d, three, three, five)
				c := cluster.Start(t, cluster.Options{
					Servers: cluster.Servers(ids...), Pipes: true, Raft: func(c *raft.Config) { c.CommitTimeout = time.Second },
					Config: func(c *autopilot.Config) { c.MinQuorum = len(ids) },
				})
				c.WaitForVoters(time.Minute, ids...)
				w := &truth{night: newNight(t, c), ids: ids, starts: map[raft.ServerID][]time.Time{}, faults: map[raft.ServerID]string{}, elected: map[uint64]election{}}
				for _, id := range ids {
					w.start(id)
				}
				w.pass(2 * time.Second)
				for range 5 {
					w.inflict(d)
					w.pass(time.Duration(faultplan.Pick(d, 100, 1500, 4000, 8000)) * time.Millisecond)
				}
				w.pass(15 * time.Second)

				events := w.events(ids[0], ever)
				for _, e := range events {
					w.checkEvent(e)
				}
				for id, starts := range w.starts {
					recorded := slices.DeleteFunc(slices.Clone(events), func(e operator.Event) bool { return e.Kind != operator.EventStart || e.Servers[0] != id })
					assert.Len(t, recorded, len(starts))
				}
				t.Log("outages:", w.checkOutages(events), "events:", len(events))
				if t.Failed() {
					for _, e := range events {
						t.Log(e.Time.Format(time.StampMilli), e.Term, e.Recorder, e.Summary, "|", e.Reason)
					}
				}
			})
		})
	}
}
