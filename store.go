package autopilot

import (
	"context"
	"sync"
)

// A ConfigStore keeps the Config. The application replicates it, usually through its FSM, so that
// what operators decide outlasts a change of leader and a restart.
type ConfigStore interface {
	// Load returns the Config, and an index that changes whenever the Config does. It may answer
	// from this server's own copy.
	Load(ctx context.Context) (c Config, index uint64, err error)
	// CompareAndSet stores c, which is valid, if the index is still the one given, and reports
	// whether it did. It is called on the leader.
	CompareAndSet(ctx context.Context, c Config, index uint64) (bool, error)
}

// MemoryStore returns a ConfigStore that starts with c and is not replicated. It suits tests, and
// a Config that never changes.
func MemoryStore(c Config) ConfigStore { return &memoryStore{config: c.clone(), index: 1} }

type memoryStore struct {
	mu     sync.Mutex
	config Config
	index  uint64
}

func (m *memoryStore) Load(context.Context) (Config, uint64, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.config.clone(), m.index, nil
}

func (m *memoryStore) CompareAndSet(_ context.Context, c Config, index uint64) (bool, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if index != m.index {
		return false, nil
	}
	m.config, m.index = c.clone(), index+1
	return true, nil
}
