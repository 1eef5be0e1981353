package switching

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/compat"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A habit is something that real programs count on. It returns its outcome and how long it took.
type habit struct {
	name, voters, want string
	within             time.Duration
	run                func(*program) (string, time.Duration)
}

// habits runs each with both kinds of statistics, on a network that takes 1 ms each way.
func habits() (all []scenario) {
	for _, h := range slices.Concat(calls, cleanups, details) {
		for kind, use := range map[string]func(*program){"asking": (*program).asking, "reporting": (*program).reporting} {
			all = append(all, scenario{h.name + ", " + kind, h.want + ", in time", func(t *testing.T) string {
				p := bootWith(t, h.voters, raft.DefaultConfig().CommitTimeout, false)
				for _, id := range ids("abcdefgh") {
					p.nodes.Slow(id, time.Millisecond/2)
				}
				require.NoError(t, p.nodes.Leader().Raft.RemoveServer("nobody", 0, 0).Error()) // so that every FSM has had an entry
				use(p)
				outcome, took := h.run(p)
				if took > h.within {
					return fmt.Sprintf("%s, late | took %s", outcome, took)
				}
				return fmt.Sprintf("%s, in time | took %s", outcome, took)
			}})
		}
	}
	return all
}

const (
	aRound  = 5 * roundTrip // with the entries that raft commits
	aMoment = 500 * time.Millisecond
)

var calls = []habit{
	{"AddServer under the lock", "abc", "<nil>, abc+d", aRound, func(p *program) (string, time.Duration) {
		pilot, d := p.settle(), p.launch("d")
		p.list("d")
		return p.callLocked(func() error { return pilot.AddServer(d) })
	}},
	{"AddServer under the lock before Start", "abc", "<nil>, abc+d", aRound, func(p *program) (string, time.Duration) {
		pilot, d := p.pilot("a"), p.launch("d")
		return p.callLocked(func() error { return pilot.AddServer(d) })
	}},
	{"RemoveServer under the lock, of three", "abc", "<nil>, ab", aMoment, func(p *program) (string, time.Duration) {
		pilot := p.settle()
		return p.callLocked(func() error { return pilot.RemoveServer("c") })
	}},
	{"RemoveServer under the lock, of four", "abcd", "<nil>, abc", aRound, func(p *program) (string, time.Duration) {
		pilot := p.settle()
		return p.callLocked(func() error { return pilot.RemoveServer("d") })
	}},
	{"a rebuilt machine", "abc", "<nil>, ab+d, abd", aMoment, func(p *program) (string, time.Duration) {
		pilot, d := p.settle(), p.rebuild("c", "d")
		outcome, took := p.call(func() error { return pilot.AddServer(d) })
		return outcome + ", " + p.after(30*time.Second), took
	}},
	{"a rebuilt machine under the lock", "abc", "<nil>, ab+d", aMoment, func(p *program) (string, time.Duration) {
		pilot, d := p.settle(), p.rebuild("c", "d")
		return p.callLocked(func() error { return pilot.AddServer(d) })
	}},
	{"the leader leaves", "abc", "<nil>, bc", aRound, func(p *program) (string, time.Duration) {
		pilot := p.settle()
		began := time.Now()
		err := pilot.RemoveServer("a")
		took := time.Since(began)
		p.nodes.Leader()
		return fmt.Sprintf("%v, %s", err, p.after(0)), took
	}},
	{"a live voter leaves at MinQuorum", "abc", "<nil>, ab", aRound, func(p *program) (string, time.Duration) {
		pilot := p.settle()
		return p.call(func() error { return pilot.RemoveServer("c") })
	}},
	{"all but one leave", "abcde", "<nil>, a", 4 * aRound, func(p *program) (string, time.Duration) {
		pilot := p.settle()
		return p.call(func() error {
			return errors.Join(pilot.RemoveServer("b"), pilot.RemoveServer("c"), pilot.RemoveServer("d"), pilot.RemoveServer("e"))
		})
	}},
	{"a live voter leaves beside a dead one", "abcde", "<nil>, abce", aRound, func(p *program) (string, time.Duration) {
		pilot := p.settle()
		p.nodes.Kill("e")
		return p.call(func() error { return pilot.RemoveServer("d") })
	}},
	{"a dead former leader is removed", "abc", "<nil>, bc", 2 * aRound, func(p *program) (string, time.Duration) {
		p.settle().Stop()
		p.nodes.Kill("a")
		pilot := p.start(p.nodes.Leader().ID)
		return p.call(func() error { return pilot.RemoveServer("a") })
	}},
}

// quick has the intervals that programs run their tests with.
var quick = []autopilot.Option{autopilot.WithUpdateInterval(100 * time.Millisecond), autopilot.WithReconcileInterval(300 * time.Millisecond)}

var cleanups = []habit{
	// The program calls a server left after 3 s of silence, and removes it when it is told to.
	{"a dead server is cleaned up", "abcd", "abc", 7 * time.Second, deadServer},
	{"a dead server of five is cleaned up", "abcde", "abce", 7 * time.Second, deadServer},
	// It stays for MinQuorum until a newcomer has been stable for 5 s.
	{"a dead server is replaced", "abc", "abd", 7 * time.Second, func(p *program) (string, time.Duration) {
		p.config.ServerStabilizationTime = 5 * time.Second
		pilot := p.settle(quick...)
		p.nodes.Kill("c")
		time.Sleep(15 * time.Second)
		p.mark("c", autopilot.NodeLeft)
		time.Sleep(2 * time.Second)
		p.join("d")
		took := p.until(func() bool { return pilot.GetState().Healthy && slices.Contains(pilot.GetState().Voters, "d") })
		return p.after(0), took
	}},
	// The reconcile interval is 10 s, and it counts from the next update.
	{"a silent member that nobody lists", "abc", "abc", 12500 * time.Millisecond, func(p *program) (string, time.Duration) {
		p.config.LastContactThreshold = 5 * time.Second // compat waits for that too
		p.settle()
		return p.stray()
	}},
	{"a silent member that nobody lists, at short intervals", "abc", "abc", time.Second, func(p *program) (string, time.Duration) {
		p.config.LastContactThreshold = 200 * time.Millisecond
		p.change(func() { p.reportEvery = 100 * time.Millisecond })
		p.settle(quick...)
		return p.stray()
	}},
}

func deadServer(p *program) (string, time.Duration) {
	pilot := p.settle(quick...)
	p.change(func() { p.onRelease = func(id raft.ServerID) { p.locked(func() { _ = pilot.RemoveServer(id) }) } }) // the outcome tells
	p.nodes.Kill("d")
	time.AfterFunc(3*time.Second, func() { p.mark("d", autopilot.NodeLeft) })
	return p.untilGone("d")
}

var errUnreadable = errors.New("no configuration")

var details = []habit{
	{"who is asked for statistics", "abc", "[a b c e]", 0, func(p *program) (string, time.Duration) {
		for _, id := range ids("de") {
			p.launch(id)
			p.list(id)
		}
		p.mark("d", autopilot.NodeLeft)
		p.settle(autopilot.WithReconciliationDisabled())
		return show(p, &p.asked), 0
	}},
	// Where the servers report, that is with its first report.
	{"a joiner turns healthy", "abc", "abc+d", 2200 * time.Millisecond, func(p *program) (string, time.Duration) {
		pilot := p.settle(quick...)
		p.join("d")
		took := p.until(func() bool { return pilot.GetServerHealth("d").IsStable(time.Now(), 0) })
		return p.after(0), took
	}},
	{"raft's errors", "abc", "unreadable [true true true], on a follower [true true]", 0, func(p *program) (string, time.Duration) {
		pilot, follower, d := p.pilot("a"), p.pilot("b"), p.launch("d")
		notLeader := []bool{is(follower.AddServer(d), raft.ErrNotLeader), is(follower.RemoveServer("c"), raft.ErrNotLeader)}
		p.change(func() { p.unreadable = errUnreadable })
		_, err := pilot.NumVoters()
		unreadable := []bool{is(err, errUnreadable), is(pilot.RemoveServer("c"), errUnreadable), is(pilot.AddServer(d), errUnreadable)}
		return fmt.Sprintf("unreadable %v, on a follower %v", unreadable, notLeader), 0
	}},
}

func is(err, target error) bool { return err == target } //nolint:errorlint // as callers compare them

// call describes a call's error and raft's configuration straight after it.
func (p *program) call(f func() error) (string, time.Duration) {
	began := time.Now()
	err := f()
	return fmt.Sprintf("%v, %s", err, p.after(0)), time.Since(began)
}

func (p *program) callLocked(f func() error) (outcome string, took time.Duration) {
	p.locked(func() { outcome, took = p.call(f) })
	return outcome, took
}

// rebuild starts a new server at the address of one that has died, and is still listed as alive.
func (p *program) rebuild(old, id raft.ServerID) *autopilot.Server {
	p.nodes.Kill(old)
	time.Sleep(15 * time.Second)
	s := cluster.Servers(id)[0]
	s.Address = p.nodes.Node(old).Address
	p.nodes.Add(s)
	p.list(id)
	record := p.record(id)
	return &record
}

// stray gives a vote to a server behind the autopilot's back, and waits for it to go.
func (p *program) stray() (string, time.Duration) {
	require.NoError(p.t, p.nodes.Leader().Raft.AddVoter("h", p.launch("h").Address, 0, 0).Error())
	return p.untilGone("h")
}

func (p *program) untilGone(id string) (string, time.Duration) {
	took := p.until(func() bool { return !strings.Contains(p.after(0), id) })
	return p.after(0), took
}

func (p *program) until(met func() bool) time.Duration {
	began := time.Now()
	for time.Since(began) < time.Minute && !met() {
		time.Sleep(roundTrip)
	}
	return time.Since(began)
}
