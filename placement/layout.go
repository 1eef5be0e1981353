package placement

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// members is the position of the members among a shard's groups.
const members = 0

// A layout is where one shard's replicas are to be. Those that only cover follow from the rest.
type layout struct {
	*pool
	*rules
	shard    *Shard
	problem  error     // why none of its replicas may be deleted
	deleting bool      // for deletion
	before   []replica // sorted by host
	avoided  []int     // hosts

	slots        []slot    // the replicas that count toward their groups
	uncounted    []replica // those that count toward nothing, and must stay all the same
	short        bool      // of members, so none of those that exist may go
	hypothetical bool      // it is only tried out: its members stay, and it weighs nothing
}

type replica struct {
	host  int
	group string
}

type slot struct{ host, group int }

const nowhere = -1

// newLayout begins with a slot for every replica whose host still suits it.
func (p *pool) newLayout(s *Shard) *layout {
	l := &layout{pool: p, rules: p.rulesFor(s.Tags), shard: s, before: make([]replica, len(s.Replicas))}
	for i, r := range s.Replicas {
		l.before[i] = replica{p.index[r.Host], r.Group}
	}
	slices.SortFunc(l.before, byHost)

	for _, id := range s.Avoid {
		if h, known := p.index[id]; known {
			l.avoided = append(l.avoided, h)
		}
	}

	marked, badMark := s.markedForDeletion()
	l.problem = cmp.Or(l.err, badMark, l.checkReplicas())
	if l.problem != nil || marked {
		l.rules, l.deleting = p.rulesFor(nil), l.problem == nil
	} else if l.groups[members].count == 0 {
		l.problem = errNoMemberTag
	}
	for h, covered := range l.covers {
		if covered {
			p.total.add(h, 1)
		}
	}
	for _, r := range l.before {
		switch g := l.groupNamed(r.group); {
		case g >= 0 && l.fits[g][r.host] && !l.deleting && (g != members || l.problem == nil):
			l.add(slot{r.host, g})
		case l.deletesNothing(), r.group != GroupMember && l.unmatched[r.group] != "":
			l.keepUncounted(r)
		}
	}
	return l
}

func byHost(a, b replica) int {
	if a.host != b.host {
		return a.host - b.host
	}
	return cmp.Compare(a.group, b.group)
}

func (l *layout) checkReplicas() error {
	for i, r := range l.before {
		switch id := l.hosts[r.host].ID; {
		case id == "":
			return errors.New("a replica has no host")
		case r.group == "":
			return fmt.Errorf("the replica on %q has no group", id)
		case i > 0 && l.before[i-1].host == r.host:
			return fmt.Errorf("it has two replicas on %q", id)
		}
	}
	return nil
}

// deletesNothing is true where the input is more likely wrong than the replicas are.
func (l *layout) deletesNothing() bool { return l.problem != nil || l.listed == 0 }

func (l *layout) groupNamed(name string) int {
	return slices.IndexFunc(l.groups, func(g need) bool { return g.name == name })
}

// trim gives up the slots that are too many, and the members that share a value.
func (l *layout) trim() {
	if l.deletesNothing() {
		return
	}
	for g, need := range l.groups {
		for n := l.count(g); n > 0; n-- {
			i, crowding := l.leastUseful(g)
			if n <= need.count && (g != members || crowding == 0) {
				break
			}
			l.remove(i)
		}
	}
}

// leastUseful returns the most crowded slot of a group and, of those, the one on the heaviest host.
func (l *layout) leastUseful(g int) (worst int, most uint64) {
	worst, loads := -1, l.loads()
	for i, s := range l.slots {
		if s.group != g {
			continue
		}
		c := l.crowding(s, i)
		if worst < 0 || c > most || c == most && loads.saving(s.host) >= loads.saving(l.slots[worst].host) {
			worst, most = i, c
		}
	}
	return worst, most
}

// crowding is how many of its group, but for slot except, share their values with s. For a
// member it must be 0.
func (l *layout) crowding(s slot, except int) (sum uint64) {
	for k, values := range l.values {
		for i, o := range l.slots {
			if i != except && o.group == s.group && o.host != nowhere && values[o.host] == values[s.host] {
				sum += weight(k)
			}
		}
	}
	return sum
}

// weight has each of the first vary keys outweigh all that follow it.
func weight(key int) uint64 { return 1 << (10 * max(0, 4-key)) }

func (l *layout) count(g int) (n int) {
	for _, s := range l.slots {
		if s.group == g {
			n++
		}
	}
	return n
}

// at returns the position of the slot on a host, or -1.
func (l *layout) at(host int) int {
	return slices.IndexFunc(l.slots, func(s slot) bool { return s.host == host })
}

func (l *layout) hasUncounted(host int) bool {
	return slices.ContainsFunc(l.uncounted, func(r replica) bool { return r.host == host })
}

// exists reports whether s needs no move.
func (l *layout) exists(s slot) bool { return holds(l.before, replica{s.host, l.groups[s.group].name}) }

func holds(sorted []replica, r replica) bool {
	_, found := slices.BinarySearchFunc(sorted, r, byHost)
	return found
}

// pinned reports whether s must stay on its host.
func (l *layout) pinned(s slot) bool {
	return s.group == members && l.hypothetical || (s.group == members && l.short || l.deletesNothing()) && l.exists(s)
}

func (l *layout) avoids(host int) bool { return slices.Contains(l.avoided, host) }

func (l *layout) covered(host int) bool { return l.covers != nil && l.covers[host] }

// loads returns the table by which this shard chooses hosts. If it covers them, their total load is
// the same whichever it chooses.
func (l *layout) loads() *loadTable {
	if l.covers != nil {
		return &l.placed
	}
	return &l.total
}

func (l *layout) addLoad(host, replicas int) {
	if l.hypothetical || host == nowhere {
		return
	}
	l.placed.add(host, replicas)
	if !l.covered(host) {
		l.total.add(host, replicas)
	}
}

func (l *layout) add(s slot) {
	l.slots = append(l.slots, s)
	l.addLoad(s.host, 1)
}

func (l *layout) remove(i int) {
	l.addLoad(l.slots[i].host, -1)
	l.slots = slices.Delete(l.slots, i, i+1)
}

func (l *layout) move(i, to int) {
	l.addLoad(l.slots[i].host, -1)
	l.slots[i].host = to
	l.addLoad(to, 1)
}

func (l *layout) keepUncounted(r replica) {
	l.uncounted = append(l.uncounted, r)
	l.addLoad(r.host, 1)
}
