package operator

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

func linesOf(records []*record) (lines []string) {
	for _, r := range records {
		lines = append(lines, string(r.line))
	}
	return lines
}

// Servers record and copy at random, with clocks that say anything. All end with the last of each kind.
func TestCopiesOfTheHistoryConverge(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		random := rand.New(rand.NewPCG(seed, 0))
		logs := []*eventLog{newEventLog("a"), newEventLog("b"), newEventLog("c")}
		cursors := map[[2]int]string{}
		fetch := func(to, from int) {
			news, cursor := logs[from].after(append(logs[to].lastCursors(), cursors[[2]int{to, from}]))
			copies := make([]*record, len(news))
			for i, r := range news {
				copied := *r
				copies[i] = &copied
			}
			logs[to].merge(copies)
			cursors[[2]int{to, from}] = cursor
		}
		written := map[EventKind][]string{}
		for term := range uint64(60) {
			var events []Event
			for i := range random.IntN(100) {
				kind := []EventKind{EventStep, EventStep, EventStep, EventConfig}[random.IntN(4)]
				events = append(events, Event{Time: time.Unix(random.Int64N(1e9), 0), Kind: kind, Summary: fmt.Sprint(term, " ", i)})
				written[kind] = append(written[kind], events[i].Summary)
			}
			logs[random.IntN(3)].write(term, events...)
			fetch(random.IntN(3), random.IntN(3))
		}
		for _, pair := range [][2]int{{0, 1}, {0, 2}, {1, 0}, {2, 0}} {
			fetch(pair[0], pair[1])
		}
		require.Greater(t, len(written[EventStep]), maxPerKind)
		written[EventStep] = written[EventStep][len(written[EventStep])-maxPerKind:]
		for _, l := range logs {
			kept := map[EventKind][]string{}
			for _, r := range l.all() {
				kept[r.Kind] = append(kept[r.Kind], r.Summary)
			}
			require.Equal(t, written, kept, "seed %d", seed)
		}
	}
}

// idlePilot is for a recorder that is given States by hand.
func idlePilot(t *testing.T) *autopilot.Autopilot {
	return cluster.Start(t, cluster.Options{Servers: cluster.Servers("a"), Unmanaged: []raft.ServerID{"a"}}).Node("a").Autopilot
}

// show gives a recorder a State, and again once a majority has followed that for a moment.
func show(r *recorder, s autopilot.State) {
	r.current = func() (autopilot.State, error) {
		return autopilot.State{Term: s.Term, Servers: []autopilot.ServerState{{Suffrage: autopilot.Voter, Term: s.Term, LastContact: time.Now()}}}, nil
	}
	r.observe(s, nil)
	time.Sleep(moment)
	r.observe(s, nil)
}

func TestThousandsOfFailuresPushOutOnlyTheirOwnKind(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		log := newEventLog("a")
		r := newRecorder(idlePilot(t), "a", log)
		s := autopilot.State{Term: 2, Leader: "a", Elected: time.Now(), Steps: []autopilot.Step{{Number: 3, Time: time.Now(), Action: autopilot.ActionAdd, ID: "b"}}}
		for i := range 5000 {
			s.Servers = append(s.Servers, autopilot.ServerState{Server: autopilot.Server{ID: raft.ServerID(fmt.Sprintf("n%04d", i))}, Suffrage: autopilot.NonVoter, MemberBeforeElection: true})
		}
		show(r, s)
		assert.Equal(t, map[EventKind]int{EventLeader: 1, EventGap: 1, EventStep: 1, EventUnhealthy: maxPerKind}, countKinds(log.all()))
		assert.Equal(t, "2 steps are missing", log.all()[1].Summary)
		assert.Regexp(t, `^only the last 1000 events of the kind unhealthy are kept, from \S+ on$`, strings.Join(dropNotices(log.all(), time.Time{}), "\n"))
		assert.Empty(t, dropNotices(log.all(), time.Now().Add(time.Second)))

		before := linesOf(log.all())
		r.merges++ // it looks at the history again
		show(r, s)
		assert.True(t, slices.Equal(before, linesOf(log.all())), "what was pushed out is not recorded again")
	})
}

// Until the Delegate has answered, a State has the default Config and no tags.
func TestALeaderRecordsNoRisksBeforeItHasTheConfig(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		log := newEventLog("a")
		r := newRecorder(idlePilot(t), "a", log)
		risks := func(kind autopilot.RiskKind) []autopilot.Risk { return []autopilot.Risk{{Kind: kind}} }
		show(r, autopilot.State{Term: 2, Leader: "a", Risks: risks(autopilot.RiskZoneDown)})
		for range 2 {
			show(r, autopilot.State{Term: 3, Leader: "a", Problem: "waiting", Risks: risks(autopilot.RiskBelowMinQuorum)})
			time.Sleep(minDuration)
		}
		show(r, autopilot.State{Term: 3, Leader: "a", Risks: risks(autopilot.RiskZoneDown)})
		var got []string
		for _, e := range log.all() {
			got = append(got, e.Summary)
		}
		assert.Equal(t, []string{"a leads", "the risk zone-down begins", "a leads", "the autopilot changes nothing", "the autopilot can make changes again"}, got)
	})
}

// BenchmarkHistory adds one event to a history in which five kinds are at their bound.
func BenchmarkHistory(b *testing.B) {
	log := newEventLog("n1")
	e := Event{Servers: []raft.ServerID{"n2"}, Summary: "n2 is unhealthy", Reason: "it has not replied within LastContactThreshold", Since: time.Now()}
	for _, e.Kind = range []EventKind{EventLeader, EventStep, EventRisk, EventHold, EventUnhealthy} {
		log.write(1, slices.Repeat([]Event{e}, maxPerKind)...)
	}
	for b.Loop() {
		log.write(1, e)
	}
	b.ReportMetric(float64(len(strings.Join(linesOf(log.all()), "\n")))/1e6, "MB-stored")
}

func TestAFlappingConditionCausesFewEvents(t *testing.T) {
	t.Parallel()
	for _, period := range []time.Duration{2 * time.Second, time.Minute, 3 * time.Minute, 6 * time.Minute} {
		cs, now := conditions{}, time.Unix(0, 0)
		var events []Event
		look := func(observations ...observation) {
			cs.observe(now, observations)
			events = append(events, cs.due(now, func(time.Time) bool { return true }, func(Event) (string, bool) { return "over", true })...)
			now = now.Add(time.Second)
		}
		for i := range 3600 {
			if time.Duration(i)*time.Second%period == 0 {
				look(observation{Event: Event{Kind: EventUnhealthy}})
			} else {
				look()
			}
		}
		assert.LessOrEqual(t, len(events), 60, "in an hour, every %s", period)
		for range flapQuietTime / time.Second {
			look()
		}
		for i, e := range events {
			require.Equal(t, i%2 == 1, e.Ended)
		}
		assert.True(t, events[len(events)-1].Ended)
		if period == time.Minute {
			require.Len(t, events, 10)
			assert.Contains(t, events[8].Reason, "this flaps")
			assert.Contains(t, events[9].Reason, "it came back 55 more times within 55m1s")
		}
	}
}

func TestAnEventIsBounded(t *testing.T) {
	t.Parallel()
	old, now := autopilot.DefaultConfig(), autopilot.DefaultConfig()
	for i := range 5000 {
		old.Drained = append(old.Drained, raft.ServerID(fmt.Sprint("n", i)))
	}
	now.Drained, now.ZoneTag = old.Drained[:4999], strings.Repeat("é\xff\n", 9000)
	log := newEventLog("a")
	r := newConfigRecorder(nil, nil, log)
	r.recordFound(1, settingsOf(old))
	r.record(edit{old: settingsOf(old), now: settingsOf(now), term: 1, event: Event{Kind: EventConfig}})
	r.recordFound(1, settingsOf(now))

	records := log.all()
	require.Len(t, records, 2)
	assert.Equal(t, []raft.ServerID{"n4999"}, records[1].Servers)
	assert.NotEqual(t, records[1].Changes[0].Old, records[1].Changes[0].New)
	for _, written := range records {
		assert.Less(t, len(written.line), 16<<10)
		read, err := parseRecord(written.line)
		require.NoError(t, err)
		assert.Equal(t, written.Event, read.Event)
	}
}

// A lateStore answers the edit that sets a MinQuorum of 4 late.
type lateStore struct{ autopilot.ConfigStore }

func (s lateStore) CompareAndSet(ctx context.Context, c autopilot.Config, index uint64) (bool, error) {
	set, err := s.ConfigStore.CompareAndSet(ctx, c, index)
	if c.MinQuorum == 4 {
		time.Sleep(time.Second)
	}
	return set, err
}

func TestEditsThatReturnInTheWrongOrderAreRecordedInTheRightOne(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c, log := autopilot.DefaultConfig(), newEventLog("a")
		r := newConfigRecorder(idlePilot(t), lateStore{autopilot.MemoryStore(c)}, log)
		r.recordFound(1, settingsOf(c))
		var edits sync.WaitGroup
		for i, caller := range []string{"ann", "bob"} {
			edits.Go(func() {
				c.MinQuorum = 4 + i
				_, _ = r.CompareAndSet(context.WithValue(t.Context(), requestKey{}, &changeRequest{caller: caller}), c, uint64(1+i))
			})
			synctest.Wait()
		}
		edits.Wait()
		var got []string
		for _, e := range log.all()[1:] {
			got = append(got, e.Caller+" "+e.Summary)
		}
		assert.Equal(t, []string{"ann min_quorum goes from 3 to 4", "bob min_quorum goes from 4 to 5"}, got)
	})
}
