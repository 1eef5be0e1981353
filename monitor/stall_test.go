package monitor_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
)

// A laggard answers heartbeats after a delay, and loses appends.
type laggard struct {
	raft.Transport
	delay time.Duration
}

func (l *laggard) AppendEntries(_ raft.ServerID, _ raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	if len(req.Entries) > 0 {
		return raft.ErrTransportShutdown
	}
	time.Sleep(l.delay)
	resp.Term, resp.Success = req.Term, true
	return nil
}

func TestSilenceIsNoStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &laggard{Transport: inMemory()(t)}
		l := newLeader(t, b, "b:1")
		l.heartbeat()
		assert.Error(t, l.trans.AppendEntries("b", l.to, l.request(0, entries(5, 1, 1)), new(raft.AppendEntriesResponse)))
		time.Sleep(time.Second)
		assert.Equal(t, time.Second, l.heartbeat().StalledFor)

		b.delay = 7 * time.Second
		assert.Equal(t, 1500*time.Millisecond, l.heartbeat().StalledFor)
		b.delay = 300 * time.Millisecond
		assert.Equal(t, 1800*time.Millisecond, l.heartbeat().StalledFor, "a slow link hides no disk")
	})
}
