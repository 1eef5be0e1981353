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
	Zone, Version  string
	Priority       int
	ListedAt       int // 0 for its own address; else that of the server this many places on, or -1 for a new one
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
		if s.Answering = i == leader || !k.Dead && s.Address == s.RaftAddress; i == leader {
			s.OwnAddress = s.Address
		}
		if k.Zone != "" {
			s.Tags = map[string]string{"zone": k.Zone}
		}
		if !k.Fresh {
			since = now.Add(-time.Hour)
		}
		if s.HealthySince, s.SilentSince, s.StaleSince = since, since, since; k.Dead {
			c.Down = append(c.Down, s.ID)
		}
	}
	return c
}

func name(i int) raft.ServerID { return raft.ServerID("abcdefghijklmnop"[i : i+1]) }

// A Family is every cluster of some kinds of servers, under some Configs.
type Family struct {
	Name    string
	Largest int // the number of servers up to which it is enumerated
	configs []autopilot.Config
	kinds   []Kind
	// alternate has StatusAlive and StatusUnknown take turns on servers that answer.
	alternate bool
	smallest  int
}

// Cases yields every cluster of the family, up to the renaming of its followers. The leader's ID
// takes each place among theirs in turn. Of every so many, it builds those at one offset.
func (f Family) Cases(offset, every int) iter.Seq[Case] {
	return func(yield func(Case) bool) {
		turn := 0
		var extend func(leader Kind, followers []Kind, from int) bool
		extend = func(leader Kind, followers []Kind, from int) bool {
			for _, config := range f.configs {
				if turn++; turn%every != offset || len(followers)+1 < f.smallest {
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
				if !yield(Build(config, place, kinds)) {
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
	core := vary(statuses, same, dead, func(k *Kind) { k.Lagging = true })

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
	families := []Family{
		{Name: "core", Largest: min(servers, 5), configs: minQuorums(1, 3, 5), kinds: core},
		{Name: "waits", Largest: min(servers-1, 4), kinds: vary(vary(statuses, same, dead), same, func(k *Kind) { k.Fresh = true }),
			configs: vary(minQuorums(1, 3), same, func(c *autopilot.Config) { c.CleanupDeadServers = false })},
		{Name: "zones", Largest: min(servers, 6), configs: zoned, kinds: slices.Concat(inZones, vary(upOrDown, same, stale))},
		{Name: "versions", Largest: min(servers, 7), configs: vary(sized, migrating), kinds: vary(upOrDown, same, version("1"), version("2"))},
		{Name: "zones and versions", Largest: min(servers-1, 6), configs: vary(zoned[2:], migrating), kinds: vary(inZones, version("1"), version("2"))},
		{Name: "drains", Largest: min(servers-1, 5), configs: sized, kinds: vary(vary(upOrDown, same, stale),
			same, func(k *Kind) { k.Drain = true }, func(k *Kind) { k.Replica = true }, func(k *Kind) { k.Priority = 1 })},
		{Name: "addresses", Largest: min(servers-1, 4), configs: minQuorums(1, 3),
			kinds: possible(vary(vary(vary(all, same, status(unknown), stale), same, dead), same, listedAt(1), listedAt(2), listedAt(-1)))},
	}
	if servers > 5 {
		families = append(families, Family{
			Name: fmt.Sprint("core from 6 to ", servers), Largest: servers, smallest: 6, alternate: true, configs: minQuorums(1, 3, 5), kinds: folded,
		})
	}
	return families
}
