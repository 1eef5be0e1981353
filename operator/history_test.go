package operator_test

import (
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

func TestHistoryTellsWhatHappenedAndWhy(t *testing.T) {
	overNight(t, three, func(n *night) {
		t := n.t
		n.List.Configure(func(c *autopilot.Config) { c.DeadServerThreshold = 20 * time.Second })
		time.Sleep(time.Second)
		began := time.Now()
		n.kill("c")
		time.Sleep(2 * time.Second)
		n.List.SetStatus(autopilot.StatusFailed, "c")
		time.Sleep(30 * time.Second)
		n.Add(autopilot.Server{ID: "d"})
		n.serve("d")
		n.WaitForVoters(time.Minute, "a", "b", "d")
		time.Sleep(6 * time.Second)

		events := n.events("a", began, operator.EventUnhealthy, operator.EventHold, operator.EventStep)
		assert.Regexp(t, `(?s)^c is unhealthy \| it has not replied.*`+
			`remove c is held by min-quorum \| 2 voters would remain.*`+
			`add d at \S+ \| .*promote d \| .*remove c \| it has failed.*c is no longer a member \| after \d+s\n`, story(events))
		assert.Contains(t, summaries(events), "remove c is no longer held by min-quorum")
		assert.NotContains(t, summaries(events), "d is unhealthy", "a new server needs a moment")
		for _, e := range events {
			if e.Kind == operator.EventHold && !e.Ended {
				assert.GreaterOrEqual(t, e.Time.Sub(e.Since), 5*time.Second, e.Summary)
			}
		}
		for _, id := range []raft.ServerID{"b", "d"} {
			assert.Equal(t, n.history("a", operator.HistoryFilter{}), n.history(id, operator.HistoryFilter{}), id)
		}

		assert.Regexp(t, `^the risk no-tolerance begins \| .+\nthe risk no-tolerance ends \| after \d+s\n$`, story(n.events("b", began, operator.EventRisk)))

		ofD := n.history("b", operator.HistoryFilter{ID: "d"}).Events
		assert.Contains(t, summaries(ofD), "promote d")
		assert.NotContains(t, summaries(ofD), "remove c")
		assert.Equal(t, ofD[len(ofD)-2:], n.history("b", operator.HistoryFilter{ID: "d", Last: 2}).Events)
		assert.Empty(t, n.events("b", time.Now()))

		saves := func() (count int) { n.disk("a").locked(func() { count = n.disks["a"].saves }); return count }
		before := saves()
		time.Sleep(time.Minute)
		assert.Equal(t, before, saves(), "an idle cluster writes nothing")
	})
}

func TestHistoryHasATransferBeforeTheLeaderThatItMade(t *testing.T) {
	overNight(t, three, func(n *night) {
		began := time.Now()
		require.Equal(n.t, http.StatusNoContent, n.ask("c", "ann", "POST /v1/autopilot/transfer?id=b", ""))
		time.Sleep(time.Second)
		n.kill("a")
		events := n.events("c", began, operator.EventRequest, operator.EventStep, operator.EventLeader)
		require.Equal(n.t, []string{"request: transfer b", "transfer b", "b leads, after a"}, summaries(events))
		assert.Equal(n.t, "ann", events[0].Caller)
		assert.Equal(n.t, raft.ServerID("a"), events[1].Recorder)
		assert.Less(n.t, events[1].Term, events[2].Term)
		assert.Contains(n.t, events[2].Reason, "the voters are a, b, c")
	})
}

func TestHistoryHasEveryChangeOfConfig(t *testing.T) {
	overNight(t, five, func(n *night) {
		t, began := n.t, time.Now()
		n.ask("b", "ann", "PATCH /v1/autopilot/config", "{stale_grace: 1m, stall_threshold: 8s}")
		n.ask("a", "bob", "POST /v1/autopilot/drain?id=e", "")
		n.ask("c", "cy", "PUT /v1/sys/storage/raft/autopilot/configuration", `{"min_quorum": 4, "dr_operation_token": "`+token+`"}`)
		n.List.Configure(func(c *autopilot.Config) { c.Paused = true })
		time.Sleep(time.Second)
		n.List.Configure(func(c *autopilot.Config) { c.MaxTrailingLogs = 9 }) // which no State has yet at the next request
		n.ask("a", "has-"+token, "PUT /v1/operator/autopilot/configuration?token="+token, `{"CleanupDeadServers": true, "MinQuorum": 4, "MaxTrailingLogs": 7}`)

		events := n.events("d", began, operator.EventConfig, operator.EventRequest)
		assert.Equal(t, `stale_grace goes from 30s to 1m0s; stall_threshold goes from none to 8s | asked by ann with PATCH /v1/autopilot/config
e is set to drain | asked by bob with POST /v1/autopilot/drain
min_quorum goes from 3 to 4 | asked by cy with PUT /v1/sys/storage/raft/autopilot/configuration
the autopilot is paused | no request was seen to make this change
max_trailing_logs goes from 250 to 9 | no request was seen to make this change
max_trailing_logs goes from 9 to 7 | asked by has-(token) with PUT /v1/operator/autopilot/configuration
`, story(events))
		assert.Equal(t, []operator.ConfigChange{{Key: "min_quorum", Old: "3", New: "4"}}, events[2].Changes)
		assert.Contains(t, n.history("d", operator.HistoryFilter{ID: "e"}).Events, events[1])
		assert.Contains(t, n.disk("d").text(), "max_trailing_logs")
		assert.NotContains(t, n.disk("d").text(), token)

		// A new leader repeats none, and finds one that was made while nobody led.
		began = time.Now()
		n.lead("b")
		assert.Empty(t, n.events("d", began, operator.EventConfig))
		n.kill("b")
		n.List.Configure(func(c *autopilot.Config) { c.Drained = nil })
		time.Sleep(10 * time.Second)
		assert.Equal(t, []string{`e is no longer drained`}, summaries(n.events("d", began, operator.EventConfig)))
	})
}

func TestHistoryHasRequestsByHandAndTheirRefusals(t *testing.T) {
	overNight(t, five, func(n *night) {
		t, began := n.t, time.Now()
		require.Equal(t, http.StatusOK, n.ask("b", "ann", "DELETE /v1/operator/raft/peer?address="+string(n.Node("e").Address), ""))
		require.Equal(t, http.StatusNoContent, n.ask("b", "", "POST /v1/sys/storage/raft/remove-peer", `{"server_id": "d"}`))
		for range 3 {
			require.Equal(t, http.StatusConflict, n.ask("b", "bob", "POST /v1/autopilot/remove?id=c", ""))
		}
		require.Equal(t, http.StatusNoContent, n.ask("b", "bob", "POST /v1/autopilot/resume", ""))
		require.Equal(t, http.StatusNotFound, n.ask("b", "bob", "POST /v1/autopilot/remove?id=x", ""))
		require.Equal(t, http.StatusBadRequest, n.ask("b", "bob", "PATCH /v1/autopilot/config", "min_quorum: 0"))
		require.Error(t, operator.Client{URL: "http://a", Token: "wrong", HTTP: &http.Client{Transport: n}}.Pause(t.Context()))

		assert.Regexp(t, `^request: remove e \| asked by ann with DELETE /v1/operator/raft/peer
remove e \| .*
request: remove d \| asked with POST /v1/sys/storage/raft/remove-peer
remove d \| .*
request: remove c \(refused\) \| asked by bob with POST /v1/autopilot/remove: 2 voters would remain.*
request: resume \| asked by bob with POST /v1/autopilot/resume
$`, story(n.events("c", began, operator.EventRequest, operator.EventStep, operator.EventConfig)))
	})
}

func TestHistoryHasReservationsAndTheirEnds(t *testing.T) {
	overNight(t, three, func(n *night) {
		time.Sleep(15 * time.Second) // until all are stable
		require.Equal(n.t, http.StatusOK, n.ask("b", "ann", "POST /v1/autopilot/reserve?id=c&for=5s", ""))
		require.Equal(n.t, http.StatusConflict, n.ask("b", "bob", "POST /v1/autopilot/reserve?id=b", ""))
		time.Sleep(10 * time.Second)
		require.Equal(n.t, http.StatusNoContent, n.ask("b", "cy", "POST /v1/autopilot/retire?id=c", ""))
		assert.Regexp(n.t, `^c is reserved by a caller that gave no name until 2000-01-01 00:00:\d\d UTC \| asked by ann with POST /v1/autopilot/reserve
c is no longer reserved \| the reservation has expired.*
c is retired \| asked by cy `, story(slices.DeleteFunc(n.history("b", operator.HistoryFilter{ID: "c"}).Events, func(e operator.Event) bool { return e.Kind != operator.EventConfig })))
		assert.Contains(n.t, story(n.events("c", ever)), "request: reserve b (refused) | asked by bob")
	})
}

func TestANewLeaderGoesOnFromTheHistory(t *testing.T) {
	overNight(t, five, func(n *night) {
		began := time.Now()
		n.kill("e")
		time.Sleep(2 * time.Second)
		n.lead("b")
		time.Sleep(10 * time.Second)
		assert.Equal(n.t, []string{"e is unhealthy"}, summaries(n.events("c", began, operator.EventUnhealthy)))

		n.kill("b")
		n.restart("e")
		time.Sleep(20 * time.Second)
		assert.ElementsMatch(n.t, []string{"e is unhealthy", "b is unhealthy", "e is healthy"}, summaries(n.events("e", began, operator.EventUnhealthy)))
	})
}

func TestALeaderFetchesWhatOnlyAFollowerHas(t *testing.T) {
	overNight(t, five, func(n *night) {
		n.kill("b", "c")
		n.ask("a", "ann", "POST /v1/autopilot/pause", "")
		time.Sleep(time.Second)
		n.kill("a", "d")
		n.answer(http.NotFound, "e")
		n.restart("b", "c")
		n.Wait(time.Minute, func(autopilot.State) bool { return true })
		n.lead("b")
		assert.NotContains(n.t, story(n.events("b", ever)), "ann")

		n.answer(nil, "e")
		assert.Contains(n.t, story(n.events("c", ever)), "the autopilot is paused | asked by ann")
	})
}

func TestHistoryIsReadWithoutAQuorumAndAfterEveryServerRestarts(t *testing.T) {
	overNight(t, three, func(n *night) {
		t := n.t
		n.ask("a", "ann", "POST /v1/autopilot/pause", "")
		before := n.events("c", ever)
		n.kill("a", "b")
		time.Sleep(10 * time.Second)
		assert.Equal(t, append(summaries(before), "c knows of no leader"), summaries(n.events("c", ever)))
		assert.Contains(t, n.notices("c"), "not in touch with a leader")

		n.kill("c")
		n.restart("b")
		alone := n.events("b", ever)
		assert.Equal(t, before, alone[:len(before)])
		assert.Equal(t, []string{"b starts"}, summaries(alone[len(before):]))
		n.restart("a", "c")
		time.Sleep(15 * time.Second)
		after := n.events("a", ever)
		assert.Equal(t, before, after[:len(before)])
		assert.Contains(t, summaries(after), "c knows of no leader")
		assert.Equal(t, 1, strings.Count(story(after), "first recorded"))
		assert.Empty(t, n.notices("a"))
	})
}

func TestOnlyNewsIsCopied(t *testing.T) {
	overNight(t, three, func(n *night) {
		for range 25 {
			n.ask("a", "ann", "POST /v1/autopilot/pause", "")
			n.ask("a", "ann", "POST /v1/autopilot/resume", "")
		}
		time.Sleep(time.Second)
		copied := func() int { n.mu.Lock(); defer n.mu.Unlock(); return n.copied }
		before := copied()
		n.kill("c")
		n.restart("c")
		n.lead("b")
		assert.Less(n.t, copied()-before, len(n.disk("a").text()))
		assert.Contains(n.t, summaries(n.events("c", ever)), "b leads, after a")
	})
}

func TestAServerSaysThatTheLeaderServesNoHistory(t *testing.T) {
	overNight(t, three, func(n *night) {
		n.hosts["b"].stop()
		n.answer(http.NotFound, "b")
		n.lead("b")
		time.Sleep(20 * time.Second)
		assert.Contains(n.t, n.notices("c"), "cannot copy from the leader b, which may have later events: b answered 404 Not Found; is an autopilot mounted there?")
	})
}

func TestAServerSaysThatTheLeadersHistoryHangs(t *testing.T) {
	overNight(t, three, func(n *night) {
		assert.Empty(n.t, n.notices("b"))
		n.answer(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, "a")
		assert.Contains(n.t, n.notices("b"), "cannot copy from the leader a, which may have later events: it has not answered")
	})
}

func TestAnotherClustersHistoryIsNotCopied(t *testing.T) {
	overNight(t, three, func(n *night) {
		from := func(identity string) http.HandlerFunc {
			return func(w http.ResponseWriter, _ *http.Request) {
				time.Sleep(time.Second)
				_, _ = w.Write([]byte(`{"cursor": "1", "identity": "` + identity + `", "records": ["{\"kind\":\"later\",\"summary\":\"theirs\",\"more\":1}"]}`))
			}
		}
		n.answer(from("other"), "c")
		assert.NotContains(n.t, summaries(n.events("a", ever)), "theirs")

		n.answer(from(n.Node("a").Autopilot.Standing().Identity), "c")
		assert.Contains(n.t, summaries(n.events("b", ever)), "theirs")
		assert.Contains(n.t, n.disk("b").text(), `"more":1`, "what a later release records is kept whole")
	})
}

func TestHistoryRefusesBadParameters(t *testing.T) {
	overNight(t, three[:1], func(n *night) {
		for _, query := range []string{"since=yesterday", "since=", "last=0", "last=x", "id=", "id=a&id=b", "server=a"} {
			assert.Equal(n.t, http.StatusBadRequest, n.ask("a", "", "GET /v1/autopilot/history?"+query, ""), query)
		}
		for _, route := range []string{"history", "history/copy"} {
			assert.Equal(n.t, http.StatusMethodNotAllowed, n.ask("a", "", "POST /v1/autopilot/"+route, ""))
		}
	})
}

func TestACallersNameIsClaimedUnlessTheAuthorizerKnowsBetter(t *testing.T) {
	overNight(t, three, func(n *night) {
		began := time.Now()
		require.NoError(n.t, operator.Client{URL: "http://b", Token: token, Caller: "ann@é\n", HTTP: &http.Client{Transport: n}}.Pause(n.t.Context()))
		r := httptest.NewRequest(http.MethodPost, "/v1/autopilot/resume", nil)
		r.Header = http.Header{"Autopilot-Caller": {"ann"}, "Cookie": {"name=bob"}, "X-Vault-Token": {token}}
		n.hosts["c"].ServeHTTP(httptest.NewRecorder(), r)
		require.NoError(n.t, n.Leader().Autopilot.HandOver(n.t.Context()))
		events := n.events("b", began, operator.EventConfig, operator.EventStep)
		assert.Regexp(n.t, `^the autopilot is paused \| asked by ann@é\n \(claimed\) with .*\nthe autopilot is resumed \| asked by bob with .*
transfer . \| the leader is about to stop or to leave`, story(events))
		assert.Equal(n.t, []bool{true, false}, []bool{events[0].Claimed, events[1].Claimed})
	})
}

func (n *night) inZones(zones ...string) {
	for i, zone := range zones {
		n.List.Edit(n.Nodes()[i].ID, func(s *autopilot.Server) { s.Tags = map[string]string{"zone": zone} })
	}
	n.List.Configure(func(c *autopilot.Config) {
		c.ZoneTag, c.TargetVoters, c.DeadServerThreshold = "zone", len(zones), 20*time.Second
	})
	time.Sleep(20 * time.Second)
}

func (n *night) ends(since time.Time) map[string]bool {
	unmended := map[string]bool{}
	for _, e := range n.events("a", since, operator.EventRisk, operator.EventUnhealthy) {
		if e.Ended {
			unmended[e.Summary] = e.Unmended
		}
	}
	return unmended
}

func TestAPrunedZoneIsNoRecovery(t *testing.T) {
	overNight(t, five, func(n *night) {
		n.inZones("v", "w", "x", "y", "z")
		began := time.Now()
		n.kill("e")
		time.Sleep(10 * time.Second)
		n.restart("e")
		time.Sleep(20 * time.Second)
		assert.Equal(n.t, map[string]bool{"e is healthy": false, "the risk zone-down ends": false}, n.ends(began))

		began = time.Now()
		n.kill("e")
		n.List.SetStatus(autopilot.StatusFailed, "e")
		time.Sleep(time.Minute)
		assert.Equal(n.t, map[string]bool{"e is no longer a member": true, "the zone that was down is pruned, with e": true}, n.ends(began))
	})
}

func TestALostQuorumIsNotTheEndOfARisk(t *testing.T) {
	overNight(t, three, func(n *night) {
		n.inZones("x", "y", "y")
		began := time.Now()
		n.FillDisk("b", "c") // they still answer, so the leader stays
		n.Node("a").Raft.Apply(nil, 0)
		time.Sleep(20 * time.Second)
		assert.Equal(n.t, map[string]bool{"the quorum is lost": true}, n.ends(began))
		n.MendDisk()
	})
}

func TestAKilledLeaderIsOneIncident(t *testing.T) {
	overNight(t, three, func(n *night) {
		time.Sleep(time.Minute)
		began := time.Now()
		n.kill("a")
		n.List.SetStatus(autopilot.StatusFailed, "a")
		time.Sleep(2 * time.Minute)
		h := n.history("b", operator.HistoryFilter{Since: began})
		require.Len(n.t, h.Incidents, 1)
		assert.True(n.t, h.Incidents[0].Open)
		assert.Regexp(n.t, `^the cluster had no leader for \ds; a is unhealthy$`, h.Incidents[0].Summary)

		n.restart("a")
		n.List.SetStatus(autopilot.StatusAlive, "a")
		time.Sleep(time.Minute)
		n.ask("b", "ann", "POST /v1/autopilot/pause", "")
		h = n.history("b", operator.HistoryFilter{Since: began})
		require.Len(n.t, h.Incidents, 1)
		assert.False(n.t, h.Incidents[0].Open)
		assert.Regexp(n.t, `; a was unhealthy, and is back \| a starts; . leads$`, h.Incidents[0].Summary+" | "+h.Incidents[0].Outcome)
		assert.Len(n.t, h.Incidents[0].Events, len(h.Events)-1, "all but the pause: %s", story(h.Events))
	})
}

func TestAFailureIsNotDatedFromTheRoutineBeforeIt(t *testing.T) {
	overNight(t, three, func(n *night) {
		time.Sleep(8 * time.Second)
		began := time.Now()
		n.kill("a")
		time.Sleep(time.Minute)
		h := n.history("b", operator.HistoryFilter{})
		require.Len(n.t, h.Incidents, 2, story(h.Events))
		assert.Contains(n.t, h.Incidents[1].Summary, "a is unhealthy")
		assert.WithinRange(n.t, h.Events[h.Incidents[1].Events[0]].Time, began, began.Add(10*time.Second))
	})
}

func TestARoutineUpgradeRecordsNoTrouble(t *testing.T) {
	overNight(t, three, func(n *night) {
		for _, id := range three {
			n.List.Edit(id, func(s *autopilot.Server) { s.Version = "1.0.0" })
		}
		n.List.Configure(func(c *autopilot.Config) { c.UpgradeMigration, c.TargetVoters = true, 3 })
		began := time.Now()
		for _, id := range []raft.ServerID{"x", "y", "z"} {
			n.Add(autopilot.Server{ID: id, Version: "2.0.0"})
			n.serve(id)
			n.Slow(id, 5*time.Millisecond)
		}
		n.WaitForVoters(2*time.Minute, "x", "y", "z")
		time.Sleep(10 * time.Second)
		assert.Empty(n.t, story(n.events("x", began, operator.EventRisk, operator.EventUnhealthy, operator.EventOutage)))
	})
}
