package autopilot

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
)

func TestWhatAProofMustShow(t *testing.T) {
	now := time.Unix(1e9, 0)
	for name, tc := range map[string]struct {
		spoil   func(b *ServerState, p *proof)
		missing string
	}{
		"stored just now":                {func(*ServerState, *proof) {}, ""},
		"not stored":                     {func(_ *ServerState, p *proof) { delete(p.stored, "b") }, "b has not"},
		"no reply since the step is due": {func(b *ServerState, _ *proof) { b.LastContact = now.Add(-time.Millisecond) }, "b has not"},
		"the last change is not stored":  {func(b *ServerState, _ *proof) { b.LastIndex = 10 }, "b has not"},
		"unresponsive since":             {func(b *ServerState, _ *proof) { b.Responsive = false }, "b has not"},
		"expired":                        {func(_ *ServerState, p *proof) { p.expires = now }, "a, b have not"},
		"lapsed": {func(_ *ServerState, p *proof) {
			p.stored["a"], p.stored["b"] = now.Add(-time.Second), now.Add(-500*time.Millisecond)
		}, "a, b have not"},
		"complete only now": {func(_ *ServerState, p *proof) { p.stored["a"] = now.Add(-time.Second) }, ""},
	} {
		s, p := &State{Time: now, Config: DefaultConfig(), Leader: "a"}, newProof(10)
		for _, id := range []raft.ServerID{"a", "b", "c"} {
			s.Servers = append(s.Servers, ServerState{Server: Server{ID: id}, Suffrage: Voter, Responsive: true, LastContact: now, LastIndex: 11})
			p.stored[id] = now
		}
		tc.spoil(s.find("b"), &p)
		m := move{action: ActionDemote, server: s.find("c")}
		reason := p.evidence(s, m, now, 11).whyUnconfirmed(s, m)
		if tc.missing == "" {
			assert.Empty(t, reason, name)
		} else {
			assert.Contains(t, reason, tc.missing, name)
		}
	}
}
