package safety

import (
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// A Kind is all that sets a server apart, but for its ID.
type Kind struct {
	Suffrage       autopilot.Suffrage
	Status         autopilot.Status
	Stale          bool
	Dead, Lagging  bool
	Fresh          bool // in this condition only since now; otherwise for an hour
	Replica, Drain bool
	Retired        bool
	Reserved       bool // for another minute
	Zone, Version  string
	Priority       int
	ListedAt       int // 0 for its own address; else that of the server this many places on, or -1 for a new one

	Stalled, Backlogged bool
	SlowDisk            bool
	WatchesDisk         bool // a stalled leader then knows that its disk hangs, unless it has a backlog, and a follower can show that its own works
	Unwatched           bool // the leader has only now begun to watch it
	Usurped             bool // a stranger replies at its address, unless it does so itself
}

// Build returns the cluster of these servers, led by the one at the position leader.
func Build(config autopilot.Config, leader int, kinds []Kind) Case {
	now := time.Unix(1e9, 0)
	c := Case{State: autopilot.State{Time: now, Config: config, Leader: name(leader), Servers: make([]autopilot.ServerState, len(kinds))}}
	for i, k := range kinds {
		s, since := &c.State.Servers[i], now
		s.ID, s.Address, s.Status, s.Suffrage, s.Stale = name(i), raft.ServerAddress(name(i)), k.Status, k.Suffrage, k.Stale
		s.ReadReplica, s.Drain, s.Version, s.LeaderPriority, s.Lagging = k.Replica, k.Drain, k.Version, k.Priority, k.Lagging
		if k.Suffrage != autopilot.NonMember {
			s.RaftAddress = s.Address
		}
		if k.ListedAt < 0 {
			s.Address += "-new"
		} else {
			s.Address = raft.ServerAddress(name((i + k.ListedAt) % len(kinds)))
		}
		s.Answering = i == leader || !k.Dead && s.Address == s.RaftAddress
		if i == leader {
			s.OwnAddress = s.Address
		}
		s.Stalled, s.Backlogged = s.Answering && s.RaftAddress != "" && k.Stalled, s.Answering && s.RaftAddress != "" && k.Backlogged
		s.DiskHung, s.SlowDisk = i == leader && s.Stalled && !s.Backlogged && k.WatchesDisk, s.Answering && k.SlowDisk
		s.DiskWorks = s.Answering && !s.Stalled && k.WatchesDisk && kinds[leader].Stalled && kinds[leader].WatchesDisk
		if k.Retired {
			c.State.Config.Retired = append(c.State.Config.Retired, s.ID)
		}
		if k.Reserved {
			c.State.Config.Reserved = append(c.State.Config.Reserved, autopilot.Reservation{ID: s.ID, Until: now.Add(time.Minute)})
		}
		if k.Unwatched {
			s.WatchedSince = now
		}
		if k.Usurped && !s.Answering && s.RaftAddress != "" {
			s.Usurper, c.State.RepliesIdentified = "stranger", true
		}
		if k.Zone != "" {
			s.Tags = map[string]string{"zone": k.Zone}
		}
		if !k.Fresh {
			since = now.Add(-time.Hour)
		}
		s.UnresponsiveSince, s.BackloggedSince = since, since
		s.HealthySince, s.SilentSince, s.StaleSince = since, since, since
		if k.Dead {
			c.Down = append(c.Down, s.ID)
		}
	}
	return c
}

// Identify has the replies tell who sent them. A server that is up where it is listed then shows as
// the usurper of a silent member that has that address, and a voter that is down is not found at a new one.
func (c *Case) Identify() {
	c.State.RepliesIdentified = true
	for i := range c.State.Servers {
		if s := &c.State.Servers[i]; s.Suffrage == autopilot.Voter && s.Address != s.RaftAddress && slices.Contains(c.Down, s.ID) {
			s.NotFoundAt = s.Address
		}
	}
	for _, claimant := range c.State.Servers {
		for i := range c.State.Servers {
			holder := &c.State.Servers[i]
			if holder.RaftAddress == claimant.Address && !holder.Answering && holder.ID != claimant.ID && !slices.Contains(c.Down, claimant.ID) {
				holder.Usurper = claimant.ID
			}
		}
	}
}

func name(i int) raft.ServerID { return raft.ServerID("abcdefghijklmnop"[i : i+1]) }

// A Family is every cluster of some kinds of servers, under some Configs.
type Family struct {
	Name    string
	Largest int // the number of servers up to which it is enumerated
	configs []autopilot.Config
	kinds   []Kind
	// alternate has StatusAlive and StatusUnknown take turns on servers that answer.
	alternate  bool
	smallest   int
	identified bool
}

// Cases yields every cluster of the family, up to the renaming of its followers. The leader's ID
// takes each place among theirs in turn. Of every so many, it builds those at one offset.
func (f Family) Cases(offset, every int) iter.Seq[Case] {
	return func(yield func(Case) bool) {
		turn := 0
		var extend func(leader Kind, followers []Kind, from int) bool
		extend = func(leader Kind, followers []Kind, from int) bool {
			for _, config := range f.configs {
				turn++
				if turn%every != offset || len(followers)+1 < f.smallest {
					continue
				}
				mix := uint32(turn) * 2654435761 >> 8
				place := int(mix) % (len(followers) + 1)
				kinds := slices.Insert(slices.Clone(followers), place, leader)
				for i := range kinds {
					if k := &kinds[i]; f.alternate && k.Status == autopilot.StatusAlive && !k.Dead && mix>>(i+8)&1 == 1 {
						k.Status = autopilot.StatusUnknown
					}
				}
				c := Build(config, place, kinds)
				if f.identified {
					c.Identify()
				}
				if !yield(c) {
					return false
				}
			}
			for i := from; i < len(f.kinds) && len(followers)+1 < f.Largest; i++ {
				if !extend(leader, append(followers, f.kinds[i]), i) {
					return false
				}
			}
			return true
		}
		for _, k := range f.kinds {
			if k.Suffrage == autopilot.Voter && !k.Dead && !k.Lagging && !extend(k, nil, 0) {
				return
			}
		}
	}
}

// vary returns each of the items with each of the changes.
func vary[T any](items []T, changes ...func(*T)) (varied []T) {
	for _, item := range items {
		for _, change := range changes {
			changed := item
			change(&changed)
			varied = append(varied, changed)
		}
	}
	return varied
}

func same[T any](*T) {}

func status(s autopilot.Status) func(*Kind) { return func(k *Kind) { k.Status = s } }
func zone(z string) func(*Kind)             { return func(k *Kind) { k.Zone = z } }
func version(v string) func(*Kind)          { return func(k *Kind) { k.Version = v } }
func listedAt(n int) func(*Kind)            { return func(k *Kind) { k.ListedAt = n } }
func stale(k *Kind)                         { k.Status, k.Stale = autopilot.StatusUnknown, true }
func dead(k *Kind)                          { k.Dead = true }

func lagging(k *Kind)    { k.Lagging = true }
func stalled(k *Kind)    { k.Stalled = true }
func backlogged(k *Kind) { k.Backlogged = true }
func slowDisk(k *Kind)   { k.SlowDisk = true }
func unwatched(k *Kind)  { k.Unwatched = true }

// lately is a change that has only just come about.
func lately(change func(*Kind)) func(*Kind) {
	return func(k *Kind) {
		change(k)
		k.Fresh = true
	}
}

func minQuorums(ns ...int) (configs []autopilot.Config) {
	for _, n := range ns {
		c := autopilot.DefaultConfig()
		c.MinQuorum = n
		configs = append(configs, c)
	}
	return configs
}

// possible drops the kinds that are neither listed nor members, or listed somewhere though stale.
func possible(kinds []Kind) []Kind {
	return slices.DeleteFunc(kinds, func(k Kind) bool { return k.Stale && (k.Suffrage == autopilot.NonMember || k.ListedAt != 0) })
}

// Families returns what to enumerate for clusters of up to the given number of servers. Those with
// more kinds of servers stop sooner.
func Families(servers int) []Family {
	const alive, unknown, failed, left = autopilot.StatusAlive, autopilot.StatusUnknown, autopilot.StatusFailed, autopilot.StatusLeft
	members := []Kind{{Suffrage: autopilot.Voter, Status: alive}, {Suffrage: autopilot.NonVoter, Status: alive}}
	all := append(slices.Clone(members), Kind{Suffrage: autopilot.NonMember, Status: alive})
	statuses := possible(vary(all, same, status(unknown), status(failed), status(left), stale))
	core := vary(statuses, same, dead, lagging)

	// No rule tells alive from unknown in a server that answers, or looks at one that is neither a
	// member nor welcome. Smaller clusters check that; in larger ones these kinds count as one each.
	folded := slices.DeleteFunc(slices.Clone(core), func(k Kind) bool {
		departed := k.Suffrage == autopilot.NonMember && (k.Status == failed || k.Status == left)
		return k.Status == unknown && !k.Stale && !k.Dead || departed && (k.Status == left || !k.Dead)
	})

	upOrDown := vary(members, same, dead)
	sized := vary(minQuorums(1, 3), same, func(c *autopilot.Config) { c.TargetVoters = 3 })
	zoned := vary(sized, func(c *autopilot.Config) { c.ZoneTag = "zone" })
	migrating := func(c *autopilot.Config) { c.UpgradeMigration = true }
	inZones := vary(upOrDown, zone("x"), zone("y"), zone("z"))
	addresses := []func(*Kind){same[Kind], listedAt(1), listedAt(2), listedAt(-1)}
	usurped := func(k *Kind) { k.Dead, k.Usurped = true, true }
	families := []Family{
		{Name: "core", Largest: min(servers, 5), configs: minQuorums(1, 3, 5), kinds: core},
		{Name: "waits", Largest: min(servers-1, 4), kinds: vary(vary(statuses, same, dead), same, func(k *Kind) { k.Fresh = true }),
			configs: vary(minQuorums(1, 3), same, func(c *autopilot.Config) { c.CleanupDeadServers = false })},
		{Name: "zones", Largest: min(servers, 6), configs: zoned, kinds: slices.Concat(inZones, vary(upOrDown, same, stale))},
		{Name: "versions", Largest: min(servers, 7), configs: vary(sized, migrating), kinds: vary(upOrDown, same, version("1"), version("2"))},
		{Name: "zones and versions", Largest: min(servers-1, 6), configs: vary(zoned[2:], migrating), kinds: vary(inZones, version("1"), version("2"))},
		{Name: "drains", Largest: min(servers-1, 5), configs: sized, kinds: vary(vary(upOrDown, same, stale),
			same, func(k *Kind) { k.Drain = true }, func(k *Kind) { k.Replica = true }, func(k *Kind) { k.Priority = 1 })},
		{Name: "reservations", Largest: min(servers, 6), configs: sized,
			kinds: vary(upOrDown, same, func(k *Kind) { k.Reserved = true }, func(k *Kind) { k.Drain = true })},
		{Name: "retirements", Largest: min(servers, 5), configs: sized,
			kinds: vary(slices.Concat(upOrDown, all[2:], vary(members, stale)), same, func(k *Kind) { k.Retired = true })},
		{Name: "addresses", Largest: min(servers-1, 4), configs: minQuorums(1, 3),
			kinds: possible(vary(vary(vary(all, same, status(unknown), stale), same, dead), addresses...))},
		{Name: "identified replies", Largest: min(servers-1, 4), configs: minQuorums(1, 3), identified: true,
			kinds: possible(vary(vary(vary(all, same, stale), same, dead, usurped), addresses...))},
		{Name: "a leader that has begun to watch", Largest: min(servers-1, 4), configs: sized[:2], identified: true,
			kinds: vary(possible(vary(vary(vary(members, same, status(left), stale), same, dead, lagging), same, listedAt(1))), unwatched)},
		{Name: "disks", Largest: min(servers, 6), configs: sized,
			kinds: slices.Concat(vary(upOrDown, same, stale), vary(vary(members, same, stalled), func(k *Kind) { k.WatchesDisk = true }), vary(members, stalled))},
		{Name: "FSMs", Largest: min(servers, 5), configs: sized[:2],
			kinds: vary(vary(members, same, dead, backlogged, lately(backlogged)), same, func(k *Kind) { k.Drain = true }, func(k *Kind) { k.Priority = 1 })},
		{Name: "giving way", Largest: min(servers, 5), configs: sized[:2], kinds: vary(vary(members[:1], func(k *Kind) { k.WatchesDisk = true }),
			same, dead, stalled, backlogged, func(k *Kind) { k.Stalled, k.Backlogged = true, true }, slowDisk,
			func(k *Kind) { k.Drain = true }, func(k *Kind) { k.Priority = 1 }, func(k *Kind) { k.SlowDisk, k.Priority = true, 1 })},
		{Name: "votes that wait", Largest: min(servers, 6), configs: zoned[2:],
			kinds: vary(slices.Concat(upOrDown, vary(members[:1], lately(dead), lately(lagging), lately(stalled))), zone("x"), zone("y"), zone("z"))},
	}
	if servers > 5 {
		families = append(families, Family{
			Name: fmt.Sprint("core from 6 to ", servers), Largest: servers, smallest: 6, alternate: true, configs: minQuorums(1, 3, 5), kinds: folded,
		})
	}
	return families
}
