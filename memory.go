package autopilot

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/call"
)

// memory is all that a process carries from one of its terms to the next. It is safe for concurrent
// use, as a transfer ends after its term has.
type memory struct {
	revision atomic.Uint64 // of the State that was published last

	mu         sync.Mutex
	flapping   map[raft.ServerID]flapRecord
	madeLeader raft.ServerID // the server that this process last handed leadership to
	transfers  call.Backoff
	gaveWay    time.Time
	config     *Config // the last that the Delegate gave; replaced, never changed
	steps      []Step  // the last that it made; replaced, never changed
	counters   Counters
}

func newMemory() *memory {
	return &memory{flapping: map[raft.ServerID]flapRecord{}, counters: Counters{Steps: map[Action]uint64{}}}
}

// A flapRecord is how a server has repaid this process's trust.
type flapRecord struct {
	trusted bool  // this process promoted it or made it leader
	flaps   uint8 // times it has since lost its health or that leadership
}

func (r flapRecord) flapped() flapRecord {
	const enough = 64 // to double any time up to flapLimit
	return flapRecord{trusted: true, flaps: min(r.flaps+1, enough)}
}

func (m *memory) flapRecord(id raft.ServerID) flapRecord {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.flapping[id]
}

func (m *memory) setFlapRecord(id raft.ServerID, r flapRecord) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.flapping[id] = r
}

// retain forgets the servers that are not in s.
func (m *memory) retain(s *State) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.flapping, func(id raft.ServerID, _ flapRecord) bool { return s.index(id) < 0 })
}

// elected notes that this process leads again, so the server it handed over to has lost the lead. If another
// has led since, that server may have handed over in good order.
func (m *memory) elected(s *State) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if last := cmp.Or(s.LastLeader, s.Leader); m.madeLeader != "" && (last == m.madeLeader || last == s.Leader) {
		m.flapping[m.madeLeader] = m.flapping[m.madeLeader].flapped()
	}
	m.madeLeader = ""
}

// transferPace is slow because a transfer that fails blocks writes while it lasts, and a second
// straight after can leave a later leader refusing them (hashicorp/raft#696).
var transferPace = call.Pace{First: 5 * time.Second, Limit: 10 * time.Minute}

// transferred records the outcome of a transfer.
func (m *memory) transferred(to raft.ServerID, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		m.transfers.Fail(err, time.Now(), transferPace)
		return
	}
	m.madeLeader, m.transfers = to, call.Backoff{}
}

func (m *memory) transferBackoff() call.Backoff {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.transfers
}

func (m *memory) noteGaveWay() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.gaveWay = time.Now()
}

func (m *memory) lastGaveWay() time.Time {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.gaveWay
}

func (m *memory) noteConfig(c *Config) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.config = c
}

// lastConfig returns what a new leader goes by until its Delegate answers.
func (m *memory) lastConfig() Config {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.config == nil {
		return DefaultConfig()
	}
	return *m.config
}

// addStep numbers and counts a step that was made.
func (m *memory) addStep(step Step) {
	const keep = 64
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counters.Steps[step.Action]++
	step.Number = lastNumber(m.steps) + 1
	m.steps = slices.Concat(m.steps[max(0, len(m.steps)-keep+1):], []Step{step})
}

func (m *memory) recentSteps() []Step {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.steps
}

func lastNumber(steps []Step) uint64 {
	if len(steps) == 0 {
		return 0
	}
	return steps[len(steps)-1].Number
}

func (m *memory) countPass(took time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counters.Passes++
	m.counters.PassTime += took
}

func (m *memory) counts() Counters {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.counters
	c.Steps = maps.Clone(c.Steps)
	return c
}
