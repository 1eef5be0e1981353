package monitor

import "github.com/autopilot/autopilot/internal/metadata"

// Metadata returns what the Monitor stores and remembers.
func (m *Monitor) Metadata() *metadata.Store { return &m.meta }

// KeepAtMost lowers the bound on the log that is kept for followers.
func (m *Monitor) KeepAtMost(bytes int64) { m.keptBytes = bytes }

// Watched reports whether Watch has begun.
func (m *Monitor) Watched() bool { return len(*m.watchers.Load()) > 0 }

// Peers returns how many servers the Monitor keeps a record of.
func (m *Monitor) Peers() int {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return len(m.peers)
}
