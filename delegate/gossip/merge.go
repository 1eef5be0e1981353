package gossip

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/serf/serf"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/monitor"
)

// A mergeFilter decides whose gossip is taken in. Serf asks it about the whole list of a server that joins
// or is joined, and about each member that is said to be alive. It does so under memberlist's lock, so
// the filter never waits for the disk.
type mergeFilter struct {
	discovery *monitor.Discovery // nil without an identity
	changed   signal.Signal

	mu sync.Mutex
	// isNew is true until a server that started with no state has a cluster.
	isNew bool
	// mustAsk has a new server believe only those that it asks. Another cluster that has had a member at
	// its address keeps calling.
	mustAsk bool
	// joinsOnlyItself means that such a server has nobody to ask, and can only be called.
	joinsOnlyItself bool
	// firstSeen is the first identity that a server without one has met. It lets in no other, or it would
	// carry each cluster's members to the other.
	firstSeen string
	// strangerStarts has when a server of another cluster started, by its name in serf.
	strangerStarts map[string]time.Time
}

// start is given whether this server was told to join another.
func (f *mergeFilter) start(told bool) {
	f.strangerStarts = map[string]time.Time{}
	f.isNew = f.discovery.IsNew()
	f.mustAsk = f.isNew && told
	f.discovery.SetAwaitingIdentity(f.mustAsk)
}

// identity returns this server's clusterTags without the stage.
func (f *mergeFilter) identity() (own clusterTags) {
	if f.discovery != nil {
		own.cluster, own.formerly = f.discovery.Identity()
	}
	return own
}

func (f *mergeFilter) clusterTags() clusterTags {
	a := f.identity()
	if isNew, _ := f.state(); isNew && a.cluster == "" {
		a.stage = stageNew
	} else if a.cluster != "" && f.discovery.IsFounding() {
		a.stage = stageFounding
	}
	return a
}

func (f *mergeFilter) state() (isNew bool, firstSeen string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.isNew, f.firstSeen
}

// foreign reports whether a member that was let in before this server had an identity must be left out now.
func (f *mergeFilter) foreign(a clusterTags) bool {
	own := f.identity()
	return own.cluster != "" && !own.shares(a) && (a.cluster != "" || a.stage == stageNew)
}

// displaced reports whether a stranger has taken a member's name, and so its ID and its address. Serf
// takes the stranger's answers to its pings for the member's.
func (f *mergeFilter) displaced(name string, started time.Time) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	since, found := f.strangerStarts[name]
	return found && !since.Before(started)
}

// notYetPrefix begins the refusals that are part of every join, and not worth a warning.
const notYetPrefix = "autopilot: not yet: "

// offeredPrefix is followed by the identities in a list that a server which must ask has refused, as JSON.
// Serf does not tell the filter who began an exchange, but it hands the filter's error to a Join of this server's.
const offeredPrefix = notYetPrefix + "this server first asks which cluster it is to join; offered "

var errIsNew = errors.New(notYetPrefix + "it has yet to learn this cluster's identity")

// offeredIn returns the identities that a Join has found, which are none for a cluster that has none.
func offeredIn(err error) (identities []string, found bool) {
	if err == nil {
		return nil, false
	}
	_, text, found := strings.Cut(err.Error(), offeredPrefix)
	return identities, found && json.NewDecoder(strings.NewReader(text)).Decode(&identities) == nil
}

// A mergeDelegate connects one instance of serf to the filter.
type mergeDelegate struct {
	*mergeFilter
	next serf.MergeDelegate // the application's own
	self string             // this server's name in that instance
}

// NotifyMerge implements serf.MergeDelegate.
func (f *mergeDelegate) NotifyMerge(members []*serf.Member) error {
	others := slices.DeleteFunc(slices.Clone(members), func(m *serf.Member) bool { return m.Name == f.self })
	if f.next != nil {
		if err := f.next.NotifyMerge(members); err != nil {
			return err
		}
	}
	if len(others) == 0 {
		return nil
	}
	return f.admit(others)
}

func (f *mergeFilter) admit(members []*serf.Member) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	self := f.identity()
	own := self.cluster
	var identities []string
	allNew, founding := true, false
	for _, m := range members {
		a := clusterTagsIn(m.Tags)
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
	case f.firstSeen != "":
		own = f.firstSeen
	// A founder has lost no member yet, so it calls only where it was told to. Nobody may know its address.
	case f.mustAsk && !f.joinsOnlyItself && !founding:
		text, _ := json.Marshal(identities) // strings
		return errors.New(offeredPrefix + string(text))
	case len(identities) > 1:
		return fmt.Errorf("autopilot: it lists members of several clusters: %q", identities)
	case len(identities) == 1:
		f.firstSeen = identities[0]
		f.changed.Raise()
		return nil
	case f.isNew:
		f.isNew, f.mustAsk = false, false
		f.changed.Raise()
	}
	// A list that also has members of this cluster is from one that could not tell them apart. Each of
	// its members passes the filter again, alone.
	if len(identities) == 0 || slices.Contains(identities, own) {
		return nil
	}
	f.addStrangers(members)
	return fmt.Errorf("autopilot: it belongs to another cluster: %q", identities[0])
}

// maxStrangerStarts bounds what strangers can have this server remember.
const maxStrangerStarts = 1024

func (f *mergeFilter) addStrangers(members []*serf.Member) {
	for _, m := range members {
		a := clusterTagsIn(m.Tags)
		if a.cluster == "" {
			continue
		}
		f.discovery.AddStranger(autopilot.Stranger{Address: addressOf(*m), Identity: a.cluster})
		if _, started, err := decode(m.Tags); err == nil && started.After(f.strangerStarts[m.Name]) {
			if len(f.strangerStarts) == maxStrangerStarts {
				clear(f.strangerStarts)
			}
			f.strangerStarts[m.Name] = started
			f.changed.Raise()
		}
	}
}

func (f *mergeFilter) setJoinsOnlyItself(only bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.joinsOnlyItself = only
}

// learn takes the answer of the servers that a new one has asked: an identity, or that they have none.
func (f *mergeFilter) learn(identity string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.mustAsk || f.firstSeen != "" {
		return
	}
	f.firstSeen = identity
	if identity == "" {
		f.isNew, f.mustAsk = false, false
	}
	f.changed.Raise()
}

// storeIdentity stores what a server without state has learnt, and then lets raft's calls in.
func (f *mergeFilter) storeIdentity() error {
	if _, firstSeen := f.state(); firstSeen != "" && f.discovery.IsNew() {
		if err := f.discovery.Learn(firstSeen); err != nil {
			return err
		}
	}
	isNew := f.discovery.IsNew()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !isNew {
		f.isNew, f.mustAsk = false, false
	}
	if f.discovery.AwaitingIdentity() != f.mustAsk {
		f.discovery.SetAwaitingIdentity(f.mustAsk)
	}
	return nil
}

// A restartGuard keeps out news of this server's last process until this one has announced itself.
// Memberlist listens before it announces, and would take the old record for its own and keep it.
// From then on memberlist refutes such news.
type restartGuard struct {
	next          serf.MergeDelegate // may be nil
	name, started string
	announced     atomic.Bool
}

func guardRestart(conf *serf.Config) {
	if m := conf.MemberlistConfig; conf.Merge == nil && (m.Alive != nil || m.Merge != nil) {
		return // serf would drop these delegates of the application's for the guard
	}
	conf.Merge = &restartGuard{next: conf.Merge, name: conf.NodeName, started: conf.Tags[tagStarted]}
}

var errOldRecord = errors.New(notYetPrefix + "this server has yet to announce its new record")

// NotifyMerge implements serf.MergeDelegate. Each member of a list comes by again, alone.
func (r *restartGuard) NotifyMerge(members []*serf.Member) error {
	if r.next != nil {
		if err := r.next.NotifyMerge(members); err != nil {
			return err
		}
	}
	if r.announced.Load() || len(members) != 1 || members[0].Name != r.name {
		return nil
	}
	if members[0].Tags[tagStarted] != r.started {
		return errOldRecord
	}
	r.announced.Store(true)
	return nil
}
