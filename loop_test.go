package autopilot

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/call"
	"github.com/autopilot/autopilot/internal/raftops"
)

// stillRaft is a leader to which nothing happens. A real one with thousands of followers would
// spend the time that is being measured.
type stillRaft struct {
	Raft
	raft.ConfigurationFuture
	members []raft.Server
}

func (r *stillRaft) GetConfiguration() raft.ConfigurationFuture { return r }
func (r *stillRaft) Configuration() raft.Configuration          { return raft.Configuration{Servers: r.members} }
func (*stillRaft) LastIndex() uint64                            { return 100 }

type stillList struct {
	Delegate
	Monitor
	config  Config
	servers []Server
}

func (l *stillList) Config(context.Context) (Config, error)         { return l.config, nil }
func (l *stillList) KnownServers(context.Context) ([]Server, error) { return l.servers, nil }

// steady returns the work of one whole pass over healthy voters, with a reading of the Delegate.
func steady(t testing.TB, servers int) (pass func()) {
	r, list := new(stillRaft), &stillList{config: DefaultConfig()}
	list.config.LastContactThreshold, list.config.ServerStabilizationTime = time.Hour, 0
	list.config.StallThreshold = 24 * time.Hour // or, in time, a pass would ask raft's loop whether it turns
	for i := range servers {
		s := Server{ID: raft.ServerID(fmt.Sprint("server-", i)), Address: raft.ServerAddress(fmt.Sprint("host-", i, ":8300")), Status: StatusAlive}
		list.servers, r.members = append(list.servers, s), append(r.members, raft.Server{ID: s.ID, Address: s.Address})
	}
	a, err := New(r, list, list)
	require.NoError(t, err)
	l := a.newLeadership(t.Context(), raftops.Leader{Term: 1, ID: r.members[0].ID, Address: r.members[0].Address}, new(call.Group))
	for _, m := range r.members[1:] {
		reporter{contacts: l.contacts}.Report(m.ID, m.Address, Stats{ID: m.ID, Term: 1, LastIndex: 100})
	}
	pass = func() {
		config, _ := a.delegate.Config(t.Context())
		known, _ := a.delegate.KnownServers(t.Context())
		listing, _ := l.observer.list.update(known)
		l.observer.accept(reading{config: &config, list: listing})
		l.pass()
	}
	pass()
	require.True(t, l.publisher.state.Healthy)
	t.Cleanup(func() { assert.EqualValues(t, 1, a.memory.revision.Load(), "nothing changed") })
	return pass
}

func BenchmarkPass(b *testing.B) {
	for _, servers := range []int{5, 50, 500, 5000} {
		b.Run(fmt.Sprint(servers), func(b *testing.B) {
			pass := steady(b, servers)
			b.ReportAllocs()
			for b.Loop() {
				pass()
			}
		})
	}
}

func TestPassAllocatesTheSameFewAtEverySize(t *testing.T) {
	small := testing.AllocsPerRun(20, steady(t, 5))
	assert.Less(t, small, 10.0)
	assert.InDelta(t, small, testing.AllocsPerRun(20, steady(t, 2000)), 0)
}

// BenchmarkHoldsToShow is the dearest case: every non-voter waits to be stable, each until another time.
func BenchmarkHoldsToShow(b *testing.B) {
	for _, servers := range []int{500, 5000} {
		b.Run(fmt.Sprint(servers), func(b *testing.B) {
			s, p := State{Time: time.Now(), Leader: "0000", Config: DefaultConfig()}, proposer{Promoter: DefaultPromoter{}}
			s.Config.TargetVoters = 3
			for i := range servers {
				srv := ServerState{Suffrage: NonVoter, Answering: true, Eligible: true, HealthySince: s.Time.Add(-time.Duration(i))}
				srv.ID = raft.ServerID(fmt.Sprintf("%04d", i))
				if i < 3 {
					srv.Suffrage = Voter
				}
				s.Servers = append(s.Servers, srv)
			}
			deriveHealth(&s)
			proposal := p.propose(&s)
			holds := reconcile(&s, proposal).holds
			require.Len(b, holds, servers-3)
			for b.Loop() {
				require.Empty(b, p.holdsToShow(&s, proposal, slices.Clone(holds)))
			}
		})
	}
}
