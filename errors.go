package autopilot

import (
	"errors"
	"fmt"

	"github.com/hashicorp/raft"
)

var (
	// ErrNotRunning means that this server leads, but Run is not running.
	ErrNotRunning = errors.New("the autopilot is not running")
	// ErrNotReady means that this server has only just become leader, and has yet to hear from the
	// others. It lasts for at most LastContactThreshold.
	ErrNotReady = errors.New("the new leader has not heard from the other servers yet")
	// ErrUnknownServer means that no member has the given ID.
	ErrUnknownServer = errors.New("no such member")
)

// NotLeaderError is the answer of a follower. It matches raft.ErrNotLeader in errors.Is.
type NotLeaderError struct {
	// Leader and Address are empty if no leader is known.
	Leader  raft.ServerID
	Address raft.ServerAddress
}

func (e NotLeaderError) Error() string {
	if e.Leader == "" {
		return "not the leader, and no leader is known"
	}
	return fmt.Sprintf("not the leader: the leader is %q at %q", e.Leader, e.Address)
}

func (NotLeaderError) Unwrap() error { return raft.ErrNotLeader }
