package monitor

import (
	"time"

	"github.com/hashicorp/raft"
)

// A stall is the time for which a server has answered, and stored none of the entries it was sent.
//
// An outage stops the clock until entries are sent again, as raft's back-off sends a healthy server
// nothing for seconds afterwards. It does not reset it, so a blip does not hide a disk that hangs.
type stall struct {
	sent     uint64        // the last index that it was sent
	since    time.Time     // zero while the clock stands
	earlier  time.Duration // before the clock last stood
	answered time.Time     // its last heartbeat; zero if that failed
}

func (s *stall) duration(now time.Time) time.Duration {
	if s.since.IsZero() {
		return s.earlier
	}
	return s.earlier + now.Sub(s.since)
}

func lastIndexIn(req *raft.AppendEntriesRequest) uint64 {
	return req.PrevLogEntry + uint64(len(req.Entries))
}

// send notes entries on their way.
func (s *stall) send(req *raft.AppendEntriesRequest, now time.Time) {
	s.sent = max(s.sent, lastIndexIn(req))
	if s.since.IsZero() && !s.answered.IsZero() {
		s.since = now
	}
}

// longestRoundTrip is how much of the wait for a heartbeat's reply counts. The rest is silence, which may
// end before the transport gives up.
const longestRoundTrip = 500 * time.Millisecond

func (s *stall) heartbeatAnswered(sent, now time.Time) {
	if silence := now.Sub(sent) - longestRoundTrip; silence > 0 && !s.since.IsZero() {
		s.since = s.since.Add(min(silence, now.Sub(s.since)))
	}
	s.answered = now
}

// heartbeatFailed stops the clock as of the last heartbeat that did not.
func (s *stall) heartbeatFailed() {
	s.earlier = max(s.earlier, s.duration(s.answered))
	s.since, s.answered = time.Time{}, time.Time{}
}

// appendAnswered takes in a reply. A store that fails shows as a refusal that lets raft back off,
// and raft then sends older entries, whose acceptance is no progress.
func (s *stall) appendAnswered(req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse, now time.Time) {
	switch last := lastIndexIn(req); {
	case resp.Success && last >= s.sent, !resp.Success && resp.NoRetryBackoff: // or raft looks for where the logs agree
		s.clear()
	case resp.Success && last > resp.LastLog:
		s.progress(now)
	}
}

func (s *stall) progress(now time.Time) { s.since, s.earlier = now, 0 }

// clear is for a server that owes nothing.
func (s *stall) clear() { s.since, s.earlier = time.Time{}, 0 }
