package autopilot

import (
	"maps"
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// flapLimit is both the longest that flapping makes a stabilization time, and how long a server
// must be healthy to be forgiven.
const flapLimit = 10 * time.Minute

// A reputation is how a server has repaid this process's trust.
type reputation struct {
	trusted bool  // this process promoted it or made it leader
	flaps   uint8 // times it has since lost its health or that leadership
}

func (r reputation) flapped() reputation {
	const enough = 64 // to double any time up to flapLimit
	return reputation{trusted: true, flaps: min(r.flaps+1, enough)}
}

// memory is all that a process carries from one of its terms to the next.
type memory struct {
	mu          sync.Mutex
	reputations map[raft.ServerID]reputation
	crowned     raft.ServerID // the server that this process last handed leadership to
	transfers   backoff
}

func (m *memory) reputation(id raft.ServerID) reputation {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.reputations[id]
}

func (m *memory) remember(id raft.ServerID, r reputation) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.reputations[id] = r
}

// retain forgets the servers that are gone.
func (m *memory) retain(s *State) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.reputations, func(id raft.ServerID, _ reputation) bool { return s.index(id) < 0 })
}

// transferred records the outcome of a transfer. One that failed blocked writes while it lasted,
// and a second straight after can leave a later leader refusing them (hashicorp/raft#696).
func (m *memory) transferred(to raft.ServerID, err error, now time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		m.transfers.fail(err, now, 5*time.Second, flapLimit)
		return
	}
	m.crowned, m.transfers = to, backoff{}
}

func (m *memory) transferBackoff() backoff {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.transfers
}

// elected notes that this process leads again, so the server it handed over to has lost the lead.
func (m *memory) elected() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.crowned != "" {
		m.reputations[m.crowned] = m.reputations[m.crowned].flapped()
		m.crowned = ""
	}
}
