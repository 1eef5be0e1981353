package gossip

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/monitor"
)

// A door decides whose gossip is taken in. Serf asks it about the whole list of a server that joins or
// is joined, and about each member that is said to be alive. It does so under memberlist's lock, so
// the door never waits for the disk.
type door struct {
	discovery *monitor.Discovery // nil without an identity
	changed   signal.Signal

	mu sync.Mutex
	// isNew is true until a server that started with no state has a cluster.
	isNew bool
	// picky has a new server believe only those that it asks. Another cluster that has had a member at
	// its address keeps calling.
	picky bool
	// seed is true while all that a picky server was told to join is itself. It can only be called.
	seed bool
	// leaning is the first identity that a server without one has met. It lets in no other, or it would
	// carry each cluster's members to the other.
	leaning string
	// usurped has when a server of another cluster started, by its name in serf.
	usurped map[string]time.Time
}

// open is given whether this server was told to join another.
func (d *door) open(told bool) {
	d.usurped = map[string]time.Time{}
	d.isNew = d.discovery.IsNew()
	d.picky = d.isNew && told
	d.discovery.SetAwaiting(d.picky)
}

// identity returns this server's allegiance without its stage.
func (d *door) identity() (own allegiance) {
	if d.discovery != nil {
		own.cluster, own.formerly = d.discovery.Identity()
	}
	return own
}

func (d *door) allegiance() allegiance {
	a := d.identity()
	if isNew, _ := d.state(); isNew && a.cluster == "" {
		a.stage = stageNew
	} else if a.cluster != "" && d.discovery.IsFounding() {
		a.stage = stageFounding
	}
	return a
}

func (d *door) state() (isNew bool, leaning string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.isNew, d.leaning
}

// foreign reports whether a member that was let in before this server had an identity must be left out now.
func (d *door) foreign(a allegiance) bool {
	own := d.identity()
	return own.cluster != "" && !own.shares(a) && (a.cluster != "" || a.stage == stageNew)
}

// displaced reports whether a stranger has taken a member's name, and so its ID and its address. Serf
// takes the stranger's answers to its pings for the member's.
func (d *door) displaced(name string, started time.Time) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	since, found := d.usurped[name]
	return found && !since.Before(started)
}

// routine begins the refusals that are part of every join, and not worth a warning.
const routine = "autopilot: not yet: "

// unasked is followed by the identities in a list that a picky server has refused, as JSON. Serf does
// not tell the door who began an exchange, but it hands the door's error to a Join of this server's.
const unasked = routine + "this server first asks which cluster it is to join; offered "

var errIsNew = errors.New(routine + "it has yet to learn this cluster's identity")

// offeredIn returns the identities that a Join has found, which are none for a cluster that has none.
func offeredIn(err error) (identities []string, found bool) {
	if err == nil {
		return nil, false
	}
	_, text, found := strings.Cut(err.Error(), unasked)
	return identities, found && json.NewDecoder(strings.NewReader(text)).Decode(&identities) == nil
}

// A doorway leads one instance of serf to the door.
type doorway struct {
	*door
	next serf.MergeDelegate // the application's own
	self string             // this server's name in that instance
}

// NotifyMerge implements serf.MergeDelegate.
func (d *doorway) NotifyMerge(members []*serf.Member) error {
	others := slices.DeleteFunc(slices.Clone(members), func(m *serf.Member) bool { return m.Name == d.self })
	if d.next != nil {
		if err := d.next.NotifyMerge(members); err != nil {
			return err
		}
	}
	if len(others) == 0 {
		return nil
	}
	return d.admit(others)
}

func (d *door) admit(members []*serf.Member) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	self := d.identity()
	own := self.cluster
	var identities []string
	allNew, founding := true, false
	for _, m := range members {
		a := allegianceIn(m.Tags)
		if self.shares(a) {
			a.cluster = own
		}
		allNew, founding = allNew && a.stage == stageNew, founding || a.stage == stageFounding
		if a.cluster != "" && !slices.Contains(identities, a.cluster) {
			identities = append(identities, a.cluster)
		}
	}

	switch {
	case allNew && own != "": // it may have been told to join another cluster
		return errIsNew
	case allNew:
		return nil
	case own != "":
	case d.leaning != "":
		own = d.leaning
	// A founder has lost no member yet, so it calls only where it was told to. Nobody may know its address.
	case d.picky && !d.seed && !founding:
		text, _ := json.Marshal(identities) // strings
		return errors.New(unasked + string(text))
	case len(identities) > 1:
		return fmt.Errorf("autopilot: it lists members of several clusters: %q", identities)
	case len(identities) == 1:
		d.leaning = identities[0]
		d.changed.Raise()
		return nil
	case d.isNew:
		d.isNew, d.picky = false, false
		d.changed.Raise()
	}
	// A list that also has members of this cluster is from one that could not tell them apart. Each of
	// its members passes the door again, alone.
	if len(identities) == 0 || slices.Contains(identities, own) {
		return nil
	}
	d.noteStrangers(members)
	return fmt.Errorf("autopilot: it belongs to another cluster: %q", identities[0])
}

// maxUsurped bounds what strangers can have this server remember.
const maxUsurped = 1024

func (d *door) noteStrangers(members []*serf.Member) {
	for _, m := range members {
		a := allegianceIn(m.Tags)
		if a.cluster == "" {
			continue
		}
		d.discovery.NoteStranger(autopilot.Stranger{Address: addressOf(*m), Identity: a.cluster})
		if _, started, err := decode(m.Tags); err == nil && started.After(d.usurped[m.Name]) {
			if len(d.usurped) == maxUsurped {
				clear(d.usurped)
			}
			d.usurped[m.Name] = started
			d.changed.Raise()
		}
	}
}

func (d *door) setSeed(seed bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.seed = seed
}

// learn takes the answer of the servers that a picky one has asked: an identity, or that they have none.
func (d *door) learn(identity string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.picky || d.leaning != "" {
		return
	}
	d.leaning = identity
	if identity == "" {
		d.isNew, d.picky = false, false
	}
	d.changed.Raise()
}

// settle stores what a server without state has learnt, and then lets raft's calls in.
func (d *door) settle() error {
	if _, leaning := d.state(); leaning != "" && d.discovery.IsNew() {
		if err := d.discovery.Learn(leaning); err != nil {
			return err
		}
	}
	isNew := d.discovery.IsNew()
	d.mu.Lock()
	defer d.mu.Unlock()
	if !isNew {
		d.isNew, d.picky = false, false
	}
	if d.discovery.Awaiting() != d.picky {
		d.discovery.SetAwaiting(d.picky)
	}
	return nil
}
