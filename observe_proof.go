package autopilot

import "cmp"

// readProof notes who has stored the latest proof, and forgets it once it can serve no more.
func (o *observer) readProof() {
	s, p := &o.state, o.proof
	if p.index == 0 {
		return
	}
	if o.stoodStill {
		p.expires = s.Time // there is no telling when they stored it
	}
	for i := range s.Servers {
		srv := &s.Servers[i]
		if srv.member() && srv.LastIndex >= p.index && !p.storedBy(srv) {
			p.stored[srv.ID] = s.Time
			if p.expires.IsZero() && srv.ID != s.Leader {
				p.expires = s.Time.Add(s.Config.proofWindow())
			}
		}
	}
	trackSince(&p.committed, !p.pending() || majorityOf(s, p.storedBy), s.Time)
	if !p.pending() && p.expired(s.Time) {
		*p = proof{}
	}

	// A server that was late stays so until it is in time, or the choice of a successor would go to and fro.
	for i := range s.Servers {
		srv := &s.Servers[i]
		due := later(p.committed, srv.WatchedSince) // it may have joined since
		late := !p.committed.IsZero() && cmp.Or(p.stored[srv.ID], s.Time).Sub(due) >= s.Config.checkInterval()
		srv.Unproven = p.index > 0 && srv.Answering && (late || srv.Unproven && !p.storedBy(srv))
	}
}
