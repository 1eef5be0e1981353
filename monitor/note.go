package monitor

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/history"
)

// What two Monitors tell each other of their histories rides in fields that raft ignores, after a line
// feed and whatever the field held:
//
//	a request   its identity   in Leader or Candidate, which are deprecated, or for TimeoutNow in Addr
//	a reply     a note         in Addr
//
// A pre-vote has no such field, but changes nothing where it is asked. Only votes, and heartbeats that
// carry an identity, get a note: a Monitor that knows nothing of this reads the Addr in other replies.
const (
	finalTag       = "\nautopilot:cluster="
	provisionalTag = "\nautopilot:provisional="
	noteTag        = "\nautopilot:note="
)

// tagged returns a field with the identity, if there is one.
func tagged(field []byte, id history.Identity) []byte {
	tag := finalTag
	switch {
	case id.Name == "":
		return field
	case id.Provisional:
		tag = provisionalTag
	}
	return append(append(append(make([]byte, 0, len(field)+len(tag)+len(id.Name)), field...), tag...), id.Name...)
}

// tag returns a field of this server's request with its identity. A raft so old that it sets no Addr
// still reads the deprecated fields.
func (m *Monitor) tag(h *raft.RPCHeader, field []byte) []byte {
	if m.noteSelf(h); len(h.Addr) == 0 {
		return field
	}
	return tagged(field, m.book().Record().Identity)
}

// untagged splits what tagged has joined.
func untagged(field []byte) ([]byte, history.Identity) {
	if rest, name, found := bytes.Cut(field, []byte(finalTag)); found {
		return rest, history.Identity{Name: string(name)}
	}
	rest, name, found := bytes.Cut(field, []byte(provisionalTag))
	return rest, history.Identity{Name: string(name), Provisional: found}
}

// A note is what a server adds to its reply.
type note struct {
	history.Identity
	Empty     bool       `json:"empty,omitempty"`
	Strangers []sighting `json:"strangers,omitempty"`
}

// A sighting is a history.Stranger, between clocks that may differ.
type sighting struct {
	Address  string        `json:"address"`
	Identity string        `json:"identity"`
	Age      time.Duration `json:"age"`
}

func (n note) addTo(h *raft.RPCHeader) {
	text, _ := json.Marshal(n) // strings, booleans and numbers
	h.Addr = bytes.Join([][]byte{h.Addr, text}, []byte(noteTag))
}

// takeNote removes the note from a reply, and returns it.
func takeNote(h *raft.RPCHeader) (n note) {
	if addr, text, found := bytes.Cut(h.Addr, []byte(noteTag)); found {
		h.Addr = addr
		_ = json.Unmarshal(text, &n) // what cannot be read tells nothing
	}
	return n
}

// refusal begins the error with which a server answers a stranger. Transports pass on only the text.
const refusal = "autopilot: it belongs to another cluster: "

func refuse(id history.Identity) error { return errors.New(refusal + id.Name) }

// noteRefusal remembers a stranger that has refused a call.
func (m *Monitor) noteRefusal(target raft.ServerAddress, err error) {
	if err == nil {
		return
	}
	if _, name, found := strings.Cut(err.Error(), refusal); found {
		m.book().NoteStranger(history.Stranger{Address: string(target), Identity: name, At: time.Now()})
	}
}

// readNote takes the note off a reply. It returns an error if that is a stranger's.
func (m *Monitor) readNote(target raft.ServerAddress, h *raft.RPCHeader) (note, error) {
	n := takeNote(h)
	if own := m.book().Record().Identity; n.Refuses(own) {
		err := fmt.Errorf("asking %s: %w", target, refuse(n.Identity))
		m.noteRefusal(target, err)
		return note{}, err
	}
	for _, s := range n.Strangers {
		m.book().NoteStranger(history.Stranger{Address: s.Address, Identity: s.Identity, At: time.Now().Add(-max(0, s.Age))})
	}
	return n, nil
}
