package monitor

import "github.com/hashicorp/raft"

// A server of the last release sends no note with most heartbeats, and reads no backlog from one. It knows
// one bit, the reply's NoRetryBackoff, which has three meanings:
//
//	the heartbeat asks    the bit says
//	nothing               the FSM has a backlog
//	for a disk check      the disk has passed it
//	backlogKnown          the server would tell of a backlog
//
// All of that is in this file, which goes when that release need no longer run beside this one.
const backlogKnown = "autopilot:backlog-known"

// A bit is what a leader remembers of asking one such server.
type bit struct{ skipped bool } // the disk check, at the last heartbeat

// askBit is question for a server that sends no note. It is called with p.mu held.
func (p *peer) askBit(field []byte) []byte {
	if check := p.monitor.diskCheck.Load(); check != nil {
		// Every other heartbeat stays free for the server to tell that its backlog has ended.
		p.bit.skipped = p.stats.Backlogged && !p.bit.skipped
		if !p.bit.skipped {
			return check.question(field)
		}
	}
	if backlogged, _ := p.monitor.backlog(); backlogged && !p.stats.BacklogKnown && !p.stats.Backlogged {
		return []byte(backlogKnown)
	}
	return field
}

// readBit takes in the answer, and reports whether it is a disk check that has passed. It is called with p.mu held.
func (p *peer) readBit(req *raft.AppendEntriesRequest, set bool) bool {
	c := readCall(req)
	if _, asked := c.diskCheck(); asked {
		return set
	}
	if string(c.field) == backlogKnown {
		p.stats.BacklogKnown = set
	} else {
		p.stats.Backlogged = set
	}
	return false
}

// asBit returns a note's answer to a heartbeat, for a leader of the last release.
func (n *note) asBit(c call) bool {
	if _, asked := c.diskCheck(); asked {
		return n.DiskWorks
	}
	return n.Backlogged || n.BacklogKnown && string(c.field) == backlogKnown
}
