package monitor

import (
	"bytes"
	"errors"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/link"
)

// A heartbeat carries a question and its reply one bit, in fields that raft leaves free: the request's
// deprecated Leader, which it ignores when Addr is set, and the reply's NoRetryBackoff. With no question
// the bit says that the FSM has a backlog. A server that knows nothing of this never sets it.
//
// diskCheck begins the one question there is. A duration follows, and the bit then says that a durable
// write took no longer than that.
const diskCheck = "autopilot:disk-check="

// withDiskCheck returns a copy of a heartbeat, as raft uses its own again, that asks for a disk check.
func withDiskCheck(req *raft.AppendEntriesRequest, limit time.Duration) *raft.AppendEntriesRequest {
	asking := *req
	asking.Leader = []byte(diskCheck + limit.String()) //nolint:staticcheck // deprecated, and so free
	return &asking
}

func askedForDiskCheck(req *raft.AppendEntriesRequest) (limit time.Duration, asked bool) {
	text, asked := bytes.CutPrefix(req.Leader, []byte(diskCheck)) //nolint:staticcheck // likewise
	if asked {
		limit, _ = time.ParseDuration(string(text)) // no write passes a limit of 0
	}
	return limit, asked
}

// SetHeartbeatHandler has raft's replies to heartbeats carry the bit.
func (t transport) SetHeartbeatHandler(handle func(raft.RPC)) {
	if handle == nil {
		t.Transport.SetHeartbeatHandler(nil)
		return
	}
	t.Transport.SetHeartbeatHandler(func(rpc raft.RPC) {
		req, ok := rpc.Command.(*raft.AppendEntriesRequest)
		if !ok || !t.monitor.bit(req) {
			handle(rpc)
			return
		}
		// Raft answers before it returns, or not at all if it has shut down.
		replies := make(chan raft.RPCResponse, 1)
		handle(raft.RPC{Command: req, RespChan: replies})
		select {
		case reply := <-replies:
			if resp, ok := reply.Response.(*raft.AppendEntriesResponse); ok {
				resp.NoRetryBackoff = true
			}
			rpc.RespChan <- reply
		default:
		}
	})
}

func (m *Monitor) bit(req *raft.AppendEntriesRequest) bool {
	limit, asked := askedForDiskCheck(req)
	if !asked {
		return link.Of(m).Backlogged()
	}
	d := m.disk.Load()
	return d != nil && d.check(limit)
}

var errSilent = errors.New("this leader went silent, as its disk hangs")

// awaitVoice holds a leader's call for as long as it is silent. Calls that failed at once would have
// raft back off, and send nothing for seconds after the silence has ended.
func (m *Monitor) awaitVoice() error {
	ended := link.Of(m).Silent()
	if ended == nil {
		return nil
	}
	<-ended
	return errSilent
}
