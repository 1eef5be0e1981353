package monitor

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/metadata"
)

// What two Monitors tell each other rides in fields that raft ignores, after whatever the field held:
//
//	a request   tags, in the order below   in Leader or Candidate, which are deprecated, or for TimeoutNow in Addr
//	a reply     a note                     in Addr
//
// A pre-vote has no such field, but changes nothing where it is asked. The replies to votes and heartbeats
// get a note. The reply to an append gets one only if that had a permit, as the last release reads the Addr there.
const (
	permitTag      = "\nautopilot:pass="
	formerlyTag    = "\nautopilot:formerly="
	finalTag       = "\nautopilot:cluster="
	provisionalTag = "\nautopilot:provisional="
	noteTag        = "\nautopilot:note="
)

// diskCheckQuestion takes the place of what a heartbeat's field held, and is followed by a duration.
const diskCheckQuestion = "autopilot:disk-check="

// A permit is a candidate's or a leader's word on the disks of empty servers. A candidate names its cluster's
// founders. A leader names the disk that it may refill, and the index that the disk must reach.
type permit struct {
	index   uint64
	diskIDs []string
}

// tag returns a field of this server's request with a permit, if there is one, and its identity. A raft so old
// that it sets no Addr still reads the deprecated fields.
func (m *Monitor) tag(h *raft.RPCHeader, field []byte, p *permit) []byte {
	if len(h.Addr) == 0 {
		return field
	}
	if p != nil {
		field = fmt.Appendf(slices.Clip(field), "%s%d %s", permitTag, p.index, strings.Join(p.diskIDs, " "))
	}
	id := m.meta.Record().Identity
	if id.Name == "" {
		return field
	}
	last := m.lastTag.Load()
	if last == nil || last.identity != id || !bytes.Equal(last.field, field) {
		last = &taggedField{id, bytes.Clone(field), slices.Concat(field, []byte(identityTags(id)))}
		m.lastTag.Store(last)
	}
	return last.tagged
}

// A taggedField is kept for the next call, which is most likely to have the same.
type taggedField struct {
	identity      metadata.Identity
	field, tagged []byte
}

func identityTags(id metadata.Identity) string {
	switch {
	case id.Provisional:
		return provisionalTag + id.Name
	case id.Formerly != "":
		return formerlyTag + id.Formerly + finalTag + id.Name
	default:
		return finalTag + id.Name
	}
}

// A call is what a request tells of its sender.
type call struct {
	header   raft.RPCHeader
	identity metadata.Identity
	permit   *permit // nil if it has none
	field    []byte  // without the tags
}

func readCall(command any) (c call) {
	switch req := command.(type) {
	case *raft.AppendEntriesRequest:
		c.header, c.field = req.RPCHeader, req.Leader //nolint:staticcheck // deprecated, and so free
	case *raft.InstallSnapshotRequest:
		c.header, c.field = req.RPCHeader, req.Leader
	case *raft.RequestVoteRequest:
		c.header, c.field = req.RPCHeader, req.Candidate //nolint:staticcheck // likewise
	case *raft.TimeoutNowRequest:
		c.header, c.field = req.RPCHeader, req.Addr
	}
	c.identity.Name = c.cut(finalTag)
	if c.identity.Name == "" {
		c.identity.Name = c.cut(provisionalTag)
		c.identity.Provisional = c.identity.Name != ""
	}
	c.identity.Formerly = c.cut(formerlyTag)
	if words := strings.Fields(c.cut(permitTag)); len(words) > 0 {
		index, _ := strconv.ParseUint(words[0], 10, 64) // a Monitor has written it
		c.permit = &permit{index, words[1:]}
	}
	return c
}

// cut takes the last tag off the field, if it is this one, and returns its value.
func (c *call) cut(tag string) string {
	rest, value, _ := bytes.Cut(c.field, []byte(tag))
	c.field = rest
	return string(value)
}

// diskCheck returns the limit of the disk check that a heartbeat asks for.
func (c call) diskCheck() (limit time.Duration, asked bool) {
	text, asked := bytes.CutPrefix(c.field, []byte(diskCheckQuestion))
	if asked {
		limit, _ = time.ParseDuration(string(text)) // no write passes a limit of 0
	}
	return limit, asked
}

// A note is what a server adds to its reply. The last release sends only the identity, Empty and Strangers.
type note struct {
	status
	Faults    []fault    `json:"faults,omitempty"`
	Strangers []sighting `json:"strangers,omitempty"` // only for a heartbeat

	text        []byte // as it was last sent or read
	unprotected string // only where it is read
}

// A status is the part of a note that == compares.
type status struct {
	metadata.Identity
	StartID string `json:"start,omitempty"`
	Empty   bool   `json:"empty,omitempty"`
	DiskID  string `json:"disk,omitempty"`
	Formed  bool   `json:"formed,omitempty"`

	// Only for a heartbeat.
	Backlogged   bool          `json:"backlogged,omitempty"`
	BacklogKnown bool          `json:"backlog_known,omitempty"`
	FSMProgress  uint64        `json:"fsm,omitempty"`
	Replaying    bool          `json:"replaying,omitempty"`
	DiskWorks    bool          `json:"disk_works,omitempty"`
	WriteTime    time.Duration `json:"write_time,omitempty"`
}

// A sighting is a metadata.Stranger, between clocks that may differ.
type sighting struct {
	Address  string        `json:"address"`
	Identity string        `json:"identity"`
	Age      time.Duration `json:"age"`
}

// ownNote returns the part of this server's note that every reply has.
func (m *Monitor) ownNote() *note {
	r := m.meta.Record()
	return &note{status: status{Identity: r.Identity, StartID: m.process.Load().id, Empty: r.Empty, DiskID: r.DiskID, Formed: r.Formed}}
}

// heartbeatNote returns this server's note for a heartbeat, with the answer to any question.
func (m *Monitor) heartbeatNote(c call) *note {
	n := m.ownNote()
	n.Backlogged, n.BacklogKnown = m.backlog()
	n.Faults, n.WriteTime = m.faultsSeenIn(c), m.WriteTime()
	if local := m.local.Load(); local != nil {
		n.Replaying = (*local).Replaying()
		if m.fsmProgress.Load() < max(1, m.lastProof.Load()) {
			m.fsmProgress.Store((*local).FSMProgress())
		}
		n.FSMProgress = m.fsmProgress.Load()
	}
	if limit, asked := c.diskCheck(); asked {
		d := m.disk.Load()
		n.DiskWorks = d != nil && d.check(limit) || d == nil && m.inMemory.Load()
	}
	if c.identity.Name != "" {
		for _, s := range m.meta.Strangers() {
			n.Strangers = append(n.Strangers, sighting{s.Address, s.Identity, time.Since(s.At)})
		}
	}
	if last := m.lastNote.Load(); last != nil && last.status == n.status && slices.Equal(last.Faults, n.Faults) && slices.Equal(last.Strangers, n.Strangers) {
		return last // most are the same as the one before, and encoding is most of a heartbeat's cost
	}
	n.text = n.encode()
	m.lastNote.Store(n)
	return n
}

// trackProofs notes the entries that a leader may want to hear of from the FSM. Under other writes its progress is
// not looked up, so the note stays the same.
func (m *Monitor) trackProofs(entries []*raft.Log) {
	for _, entry := range entries {
		if entry.Type == raft.LogBarrier || entry.Type == raft.LogConfiguration {
			m.lastProof.Store(entry.Index)
		}
	}
}

func (m *Monitor) backlog() (backlogged, known bool) {
	if local := m.local.Load(); local != nil {
		return (*local).Backlog()
	}
	return false, false
}

func (n *note) encode() []byte {
	if n.text != nil {
		return n.text
	}
	text, _ := json.Marshal(n) // strings, booleans and numbers
	return text
}

func (n *note) addTo(h *raft.RPCHeader) { h.Addr = slices.Concat(h.Addr, []byte(noteTag), n.encode()) }

// readNote takes the note off a reply, and returns last if it is the same. A reply without one gives a note
// that tells nothing. It returns an error if the note is a stranger's.
func (m *Monitor) readNote(target raft.ServerAddress, h *raft.RPCHeader, last *note) (*note, error) {
	address, text, _ := bytes.Cut(h.Addr, []byte(noteTag))
	h.Addr = address
	n := last
	if n == nil || !bytes.Equal(text, n.text) {
		n = &note{text: bytes.Clone(text)}
		_ = json.Unmarshal(text, n) // what cannot be read tells nothing
		n.unprotected = explain(n.Faults)
	}
	if n.Refuses(m.meta.Record().Identity) {
		err := fmt.Errorf("asking %s: %w", target, refuse(n.Identity))
		m.rememberRefusal(target, err)
		return nil, err
	}
	for _, s := range n.Strangers {
		m.meta.AddStranger(metadata.Stranger{Address: s.Address, Identity: s.Identity, At: time.Now().Add(-max(0, s.Age))})
	}
	return n, nil
}

// refusal begins the error with which a server answers a stranger. Transports pass on only the text.
const refusal = "autopilot: it belongs to another cluster: "

func refuse(id metadata.Identity) error { return errors.New(refusal + id.Name) }

// rememberRefusal remembers a stranger that has refused a call.
func (m *Monitor) rememberRefusal(target raft.ServerAddress, err error) {
	if err == nil {
		return
	}
	if _, name, found := strings.Cut(err.Error(), refusal); found {
		m.meta.AddStranger(metadata.Stranger{Address: string(target), Identity: name, At: time.Now()})
	}
}
