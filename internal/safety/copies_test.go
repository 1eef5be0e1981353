package safety_test

import (
	"flag"
	"math"
	"reflect"
	"strconv"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/safety"
	"github.com/autopilot/autopilot/internal/testkit/racy"
)

func TestEveryFieldOfAStateIsInItsJSON(t *testing.T) {
	var check func(reflect.Type)
	check = func(of reflect.Type) {
		switch of.Kind() {
		case reflect.Pointer, reflect.Slice, reflect.Map:
			check(of.Elem())
		case reflect.Struct:
			if of == reflect.TypeFor[time.Time]() || of == reflect.TypeFor[autopilot.Config]() { // it has a test of its own
				return
			}
			for _, f := range reflect.VisibleFields(of) {
				if name := f.Tag.Get("json"); assert.True(t, f.IsExported() && name != "-" && (name != "" || f.Anonymous), "%s.%s", of, f.Name) {
					check(f.Type)
				}
			}
		}
	}
	check(reflect.TypeFor[autopilot.State]())
}

// checkOneIn has a slow property checked on a part of the cases. It is a fifteenth under the race detector,
// and CI also runs without that.
func checkOneIn(t *testing.T, n int) {
	if racy.Detector {
		n = 15
	}
	checks := flag.Lookup("rapid.checks").Value
	all := checks.(flag.Getter).Get().(int)
	t.Cleanup(func() { require.NoError(t, checks.Set(strconv.Itoa(all))) })
	require.NoError(t, checks.Set(strconv.Itoa(all/n+1)))
}

func TestRandomStatesGiveTheSameForecastWhenCopied(t *testing.T) {
	checkOneIn(t, 1)
	rapid.Check(t, func(t *rapid.T) { require.NoError(t, safety.CheckCopies(drawLiveState(t))) })
}

func rarely(t *rapid.T, label string) bool { return mostly(t, label, false, false, true) }

// drawLiveState adds to a random cluster all that only a running leader knows.
func drawLiveState(t *rapid.T) autopilot.State {
	s := drawCase(t).State
	s.Config.Paused, s.Config.MaxTrailingLogs = mostly(t, "paused", false, false, false, true), mostly[uint64](t, "trailing", 250, 0, math.MaxUint64)
	ago := func(label string) time.Time {
		return s.Time.Add(-rapid.SampledFrom([]time.Duration{0, 1, 300 * time.Millisecond, 400*time.Millisecond + 1, 7 * time.Second, time.Hour}).Draw(t, label))
	}
	anybody := func(label string) raft.ServerID { return rapid.SampledFrom(s.Servers).Draw(t, label).ID }
	block := func(id raft.ServerID, actions ...autopilot.Action) {
		s.Blocked = append(s.Blocked, autopilot.Hold{
			ID: id, Action: rapid.SampledFrom(actions).Draw(t, "action"), Reason: "it failed: exit status 1\n",
			Rule:  rapid.SampledFrom([]autopilot.Rule{autopilot.RuleRetry, autopilot.RuleHook, autopilot.RuleDelegate}).Draw(t, "rule"),
			Until: mostly(t, "until", s.Time.Add(3*time.Second), time.Time{}, s.Time.Add(-1)),
		})
	}

	s.Term, s.Elected, s.LastLeader, s.RepliesIdentified = 5, ago("elected"), anybody("last leader"), rapid.Bool().Draw(t, "identified")
	s.Busy = rapid.IntRange(0, 4).Draw(t, "busy") == 0
	if mostly(t, "problem", false, false, false, true) {
		s.Problem = "cannot use the Delegate's list of servers: it is empty"
	}
	if rarely(t, "transfer failed") {
		block("", autopilot.ActionTransfer)
	}
	s.Config.StallThreshold = mostly(t, "stall threshold", 0, time.Second, time.Minute)
	if rarely(t, "gave way") {
		s.Blocked = append(s.Blocked, autopilot.Hold{
			ID: s.Leader, Action: autopilot.ActionResign, Rule: autopilot.RuleLeader, Reason: "it may not give way",
			Until: mostly(t, "until", s.Time.Add(time.Minute), time.Time{}),
		})
	}
	hung := rarely(t, "disk hung")
	for i := range s.Servers {
		srv := &s.Servers[i]
		srv.Stalled, srv.Backlogged, srv.Unproven, srv.DiskHung, srv.DiskWorks = false, false, false, false, false
		srv.UnresponsiveSince, srv.BackloggedSince = time.Time{}, time.Time{}
		member := srv.Suffrage != autopilot.NonMember
		srv.HealthySince, srv.SilentSince, srv.StaleSince = time.Time{}, time.Time{}, time.Time{}
		srv.ListConflict, srv.AwaitsJoinHook = !srv.Stale && mostly(t, "conflict", false, false, false, true), srv.Suffrage != autopilot.Voter && rarely(t, "join hook")
		if rarely(t, "blocked") {
			block(srv.ID, autopilot.ActionAdd, autopilot.ActionReaddress, autopilot.ActionPromote, autopilot.ActionDemote, autopilot.ActionRemove)
		}
		if !member {
			srv.Answering, srv.Lagging, srv.AwaitsRequest = false, false, rarely(t, "on request")
			continue
		}

		srv.MemberBeforeElection, srv.Demoted, srv.Flaps = mostly(t, "before election", true, false), rarely(t, "demoted"), mostly[uint8](t, "flaps", 0, 1, 64)
		if rarely(t, "reinstated") {
			srv.ReinstatedAt = ago("reinstated at")
		}
		srv.Unprotected = mostly(t, "unprotected", "", "", "", "a line is missing: mon.WatchDisk(logs, stable)")
		srv.Leaving = rarely(t, "leaving")
		srv.HadVote, srv.WatchedSince = srv.Leaving && rapid.Bool().Draw(t, "had vote"), ago("watched")
		srv.OwnAddress = rapid.SampledFrom([]raft.ServerAddress{srv.Address, srv.RaftAddress, ""}).Draw(t, "own address")
		srv.NotFoundAt = mostly(t, "not found at", "", "", srv.Address, srv.RaftAddress)
		if srv.ID != s.Leader {
			srv.Answering = srv.Answering || rarely(t, "still answers")
			srv.Lagging = srv.Lagging && srv.Answering
			srv.CannotLoad = srv.Lagging && rarely(t, "cannot load")
			srv.Outpaced = srv.Lagging && rarely(t, "outpaced")
			srv.Empty, srv.Replaying = srv.Lagging && rarely(t, "empty"), srv.Answering && rarely(t, "replaying")
			srv.Loading, srv.Term = rarely(t, "loading"), mostly[uint64](t, "term", s.Term, 0, 6)
			srv.LastContact, srv.LastIndex, srv.Lag = ago("contact"), mostly[uint64](t, "index", 9, 0), mostly[uint64](t, "lag", 0, 1000)
			if rarely(t, "usurped") {
				srv.Usurper = anybody("usurper")
			}
		}
		if leads := srv.ID == s.Leader; srv.Answering {
			srv.DiskHung, srv.DiskWorks = hung && leads, hung && !leads && mostly(t, "disk works", true, false)
			srv.Stalled = srv.DiskHung || mostly(t, "stalled", false, false, false, false, true)
			srv.Lagging = srv.Lagging || srv.Stalled && !leads && mostly(t, "lags too", true, false)
			srv.Backlogged, srv.Unproven = rarely(t, "backlogged"), !leads && rarely(t, "unproven")
			srv.SlowDisk = rarely(t, "slow disk")
		}
		// A leader keeps a clock only while its condition holds.
		if srv.Stale {
			srv.StaleSince = ago("stale")
		}
		if srv.Backlogged && mostly(t, "backlog counts", true, false) {
			srv.BackloggedSince = ago("backlogged")
		}
		if !srv.Answering || srv.Lagging || srv.Stalled {
			srv.UnresponsiveSince = ago("unresponsive")
		}
		if !srv.Answering {
			srv.SilentSince = ago("silent")
		} else if !srv.Lagging && !srv.Stalled && !srv.Stale && srv.Status <= autopilot.StatusAlive {
			srv.HealthySince = ago("healthy")
		}
	}
	return s
}
