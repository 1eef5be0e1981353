// Package metrics exports an autopilot to Prometheus. alerts.yml beside it has sample alert rules.
package metrics

import (
	"cmp"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/autopilot/autopilot"
)

type collector struct {
	pilot *autopilot.Autopilot

	leader, steps, passes                           *prometheus.Desc
	healthy, tolerance, optimistic, paused, problem *prometheus.Desc
	holds, nodeHealthy, nodeLag, nodeContact        *prometheus.Desc
	giveWay, diskHung, risk                         *prometheus.Desc
	nodeStalled, nodeBacklogged, nodeBacklog        *prometheus.Desc
	all                                             []*prometheus.Desc
}

// NewCollector returns a collector whose names begin with prefix_autopilot_, or with autopilot_ if
// prefix is empty. Only the leader reports on the cluster, as a follower's 0 would page somebody.
// It reads the State at each scrape, so a removed server's series go away.
func NewCollector(pilot *autopilot.Autopilot, prefix string) prometheus.Collector {
	c := &collector{pilot: pilot}
	desc := func(name, help string, labels ...string) *prometheus.Desc {
		c.all = append(c.all, prometheus.NewDesc(prometheus.BuildFQName(prefix, "autopilot", name), help, labels, nil))
		return c.all[len(c.all)-1]
	}
	c.leader = desc("leader", "1 if this server manages the cluster.")
	c.steps = desc("steps_total", "Changes that this process has made.", "action")
	c.passes = desc("pass_duration_seconds", "Time spent observing and planning.")
	c.healthy = desc("healthy", "1 if every member is healthy.")
	c.risk = desc("risk", "1 if the cluster has this kind of risk, which autopilot status explains.", "kind")
	c.tolerance = desc("failure_tolerance", "Responsive voters beyond a majority.")
	c.optimistic = desc("optimistic_failure_tolerance", "Healthy voters, and standbys that can step in, beyond a majority.")
	c.paused = desc("paused", "1 if the autopilot is paused.")
	c.problem = desc("delegate_failing", "1 if nothing is changed because the Delegate's answer cannot be used.")
	c.holds = desc("holds", "Steps that are due and held.", "rule")
	c.nodeHealthy = desc("node_healthy", "1 if the member is healthy.", "node_id")
	c.giveWay = desc("leader_should_give_way", "1 if the leader is stalled, has a slow disk, or its backlog has counted for StallThreshold.")
	c.diskHung = desc("leader_disk_hung", "1 if a write to the leader's log store has hung for StallThreshold.")
	c.nodeStalled = desc("node_stalled", "1 if the member answers, but has stored nothing for StallThreshold.", "node_id")
	c.nodeBacklogged = desc("node_backlogged", "1 if committed entries wait for the member's FSM.", "node_id")
	c.nodeBacklog = desc("node_backlog_seconds", "Time for which the member has had a backlog while a majority of the voters had none.", "node_id")
	c.nodeLag = desc("node_lag_entries", "Entries that the member is behind the leader.", "node_id")
	c.nodeContact = desc("node_last_contact_seconds", "Time since the member last replied, or since this leader began to wait for it.", "node_id")
	return c
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, d := range c.all {
		out <- d
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	gauge := func(d *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, value, labels...)
	}
	counters := c.pilot.Counters()
	for _, action := range []autopilot.Action{
		autopilot.ActionAdd, autopilot.ActionReaddress, autopilot.ActionPromote, autopilot.ActionDemote, autopilot.ActionTransfer, autopilot.ActionRemove,
		autopilot.ActionResign,
	} {
		out <- prometheus.MustNewConstMetric(c.steps, prometheus.CounterValue, float64(counters.Steps[action]), string(action))
	}
	out <- prometheus.MustNewConstSummary(c.passes, counters.Passes, counters.PassTime.Seconds(), nil)

	s, err := c.pilot.State()
	gauge(c.leader, bit(err == nil))
	if err != nil {
		return
	}
	gauge(c.healthy, bit(s.Healthy))
	risks := map[autopilot.RiskKind]float64{
		autopilot.RiskBelowMinQuorum: 0, autopilot.RiskNoTolerance: 0, autopilot.RiskZoneHoldsQuorum: 0, autopilot.RiskZoneDown: 0, autopilot.RiskTagUnused: 0,
		autopilot.RiskUnprotected: 0, autopilot.RiskStranger: 0,
	}
	for _, r := range s.Risks {
		risks[r.Kind] = 1
	}
	for kind, value := range risks {
		gauge(c.risk, value, string(kind))
	}
	gauge(c.tolerance, float64(s.FailureTolerance))
	gauge(c.optimistic, float64(s.OptimisticFailureTolerance))
	gauge(c.paused, bit(s.Config.Paused))
	gauge(c.problem, bit(s.Problem != ""))
	leader, _ := s.Server(s.Leader)
	backlog := func(srv autopilot.ServerState) time.Duration { return s.Time.Sub(cmp.Or(srv.BackloggedSince, s.Time)) }
	gauge(c.giveWay, bit(leader.Stalled || leader.SlowDisk || backlog(leader) >= cmp.Or(s.Config.StallThreshold, autopilot.DefaultStallThreshold)))
	gauge(c.diskHung, bit(leader.DiskHung))
	holds := map[autopilot.Rule]float64{}
	for _, h := range s.Holds {
		holds[h.Rule]++
	}
	for rule, n := range holds {
		gauge(c.holds, n, string(rule))
	}
	for _, srv := range s.Servers {
		if srv.Suffrage == autopilot.NonMember {
			continue
		}
		id, heard := string(srv.ID), srv.LastContact
		if !utf8.ValidString(id) { // one such label would fail the whole scrape
			id = strconv.Quote(id)
		}
		if heard.IsZero() {
			heard = srv.SilentSince
		}
		gauge(c.nodeHealthy, bit(srv.Healthy), id)
		gauge(c.nodeStalled, bit(srv.Stalled), id)
		gauge(c.nodeBacklogged, bit(srv.Backlogged), id)
		gauge(c.nodeBacklog, backlog(srv).Seconds(), id)
		gauge(c.nodeLag, float64(srv.Lag), id)
		gauge(c.nodeContact, s.Time.Sub(heard).Seconds(), id)
	}
}

func bit(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
