package autopilot

import "github.com/hashicorp/raft"

// Standing is what one server knows by itself, with or without a leader. All but the term and the last
// entry come from monitor.Wrap.
type Standing struct {
	// Term is raft's current term.
	Term uint64 `json:"term"`
	// LastIndex and LastTerm are those of its last entry, or of its snapshot. Of two logs, the one with
	// the higher LastTerm is the more recent, and then the one with the higher LastIndex.
	LastIndex uint64 `json:"last_index"`
	LastTerm  uint64 `json:"last_term"`
	// Identity is that of its cluster, if it has one.
	Identity string `json:"identity,omitempty"`
	// Empty means that it started with no state, and no leader has brought it up to date since. It may have
	// forgotten acknowledged writes, so its vote does not count toward a majority.
	Empty bool `json:"empty,omitempty"`
	// Unreachable and EmptyVoters are what it has found by asking for votes. They are given only while it
	// knows of no leader. A server without a vote asks nobody.
	Unreachable []raft.ServerID `json:"unreachable,omitempty"`
	EmptyVoters []raft.ServerID `json:"empty_voters,omitempty"`
	// Unmet has the members that it does not call, as it has a new address and has not met them by gossip
	// since. Its data may be a copy, and they may be the originals.
	Unmet     []raft.ServerID `json:"unmet,omitempty"`
	Strangers []Stranger      `json:"strangers,omitempty"`
	// Unprotected says which protection is off on this server and how to turn it on, if one is.
	Unprotected string `json:"unprotected,omitempty"`
	// Reason says why it knows of no leader, as far as it can tell. It is empty if it knows of one.
	Reason string `json:"reason,omitempty"`
}

// A Stranger is a server of another cluster that has called one of this cluster's, or has answered a
// call, within the last five minutes. Nothing that it sent was acted on.
type Stranger struct {
	// Address is its address for raft, or for gossip.
	Address string `json:"address"`
	// Identity is that of its cluster.
	Identity string `json:"identity"`
}
