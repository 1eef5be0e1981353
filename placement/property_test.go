package placement_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/placement"
)

var cases = flag.Int("cases", 1500, "how many random cases each property test tries")

// A world is a small input. It keeps what each shard asks for beside its tags, so that the checks
// share no code with the planner.
type world struct {
	Hosts  []placement.Host
	Shards []placement.Shard
	asks   []ask
}

type ask struct {
	groups []group // the members first
	cover  *group
	vary   []string
}

type group struct {
	name  string
	count int
	class string // of host, or empty for any
}

func (g group) filter() string {
	if g.class == "" {
		return ""
	}
	return "class=" + g.class
}

func (a ask) tags() map[string]string {
	tags := map[string]string{}
	for _, g := range a.groups {
		key := "placement:replica:" + g.name
		if g.name == "member" {
			key = "placement:member"
		}
		tags[key] = strconv.Itoa(g.count) + ";" + g.filter()
	}
	if a.cover != nil {
		tags["placement:cover"] = a.cover.filter()
	}
	if len(a.vary) > 0 {
		tags["placement:vary"] = strings.Join(a.vary, ";")
	}
	return tags
}

func (a ask) fits(g group, h placement.Host) bool {
	return h.ID != "" && !h.Down && !h.Drain && (g.class == "" || h.Tags["class"] == g.class) &&
		!slices.ContainsFunc(a.vary, func(key string) bool { return h.Tags[key] == "" })
}

// unmatched reports whether a group asks for what no host has, in whatever state.
func (a ask) unmatched(g group, hosts []placement.Host) bool {
	return (g.count > 0 || g.name == "cover") && !slices.ContainsFunc(hosts, func(h placement.Host) bool {
		h.Down, h.Drain = false, false
		return a.fits(g, h)
	})
}

// kept returns the non-voters of the groups that match no host.
func (a ask) kept(hosts []placement.Host, s placement.Shard) []placement.Replica {
	groups := slices.Clone(a.groups[1:])
	if a.cover != nil {
		groups = append(groups, *a.cover)
	}
	return slices.DeleteFunc(slices.Clone(s.Replicas), func(r placement.Replica) bool {
		return !slices.ContainsFunc(groups, func(g group) bool { return g.name == r.Group && a.unmatched(g, hosts) })
	})
}

// without returns the hosts that have none of some replicas.
func (w world) without(replicas []placement.Replica) []placement.Host {
	return slices.DeleteFunc(slices.Clone(w.Hosts), func(h placement.Host) bool {
		return slices.ContainsFunc(replicas, func(r placement.Replica) bool { return r.Host == h.ID })
	})
}

// avoiding has each shard avoid some hosts, in every other world.
func (w world) avoiding(r *rand.Rand) world {
	for i := range len(w.Shards) * r.IntN(2) {
		for range r.IntN(3) {
			w.Shards[i].Avoid = append(w.Shards[i].Avoid, fmt.Sprint("h", r.IntN(len(w.Hosts)+1)))
		}
	}
	return w
}

func (a ask) clash(x, y placement.Host) bool {
	return slices.ContainsFunc(a.vary, func(key string) bool { return x.Tags[key] == y.Tags[key] })
}

func (w world) host(id string) placement.Host {
	if i := slices.IndexFunc(w.Hosts, func(h placement.Host) bool { return h.ID == id }); i >= 0 {
		return w.Hosts[i]
	}
	return placement.Host{Down: true}
}

func oneOf(r *rand.Rand, words ...string) string { return words[r.IntN(len(words))] }

func randomWorld(r *rand.Rand, shards int) (w world) {
	for i := range 1 + r.IntN(7) {
		h := placement.Host{ID: fmt.Sprint("h", i), Capacity: float64(1 + r.IntN(4)/3), Down: r.IntN(12) == 0, Drain: r.IntN(12) == 0}
		h.Tags = map[string]string{
			"zone": oneOf(r, "a", "b", "c", "d"), "rack": oneOf(r, "1", "2", "3", "4"), "power": oneOf(r, "x", "y", "z"), "class": oneOf(r, "ssd", "hdd"),
		}
		if r.IntN(15) == 0 {
			delete(h.Tags, "zone")
		}
		w.Hosts = append(w.Hosts, h)
	}
	class := func() string { return oneOf(r, "", "", "ssd", "hdd") }
	for i := range shards {
		a := ask{groups: []group{{"member", 1 + r.IntN(3), class()}}, vary: []string{"zone", "rack", "power"}[:r.IntN(4)]}
		for _, name := range []string{"backup", "read"} {
			if r.IntN(3) == 0 {
				a.groups = append(a.groups, group{name, r.IntN(4), class()})
			}
		}
		if r.IntN(5) == 0 {
			a.cover = &group{name: "cover", class: class()}
		}
		s := placement.Shard{ID: fmt.Sprint("s", i), Tags: a.tags()}
		for _, h := range r.Perm(len(w.Hosts) + 1)[:r.IntN(len(w.Hosts)+2)] { // one is not listed
			s.Replicas = append(s.Replicas, placement.Replica{Host: fmt.Sprint("h", h), Group: oneOf(r, "member", "member", "member", "read", "backup", "cover")})
		}
		w.Shards, w.asks = append(w.Shards, s), append(w.asks, a)
	}
	return w
}

func forAll(t *testing.T, check func(t *testing.T, r *rand.Rand)) {
	for seed := range uint64(*cases) {
		func() {
			defer func() {
				if t.Failed() {
					t.Log("seed ", seed)
				}
			}()
			check(t, rand.New(rand.NewPCG(seed, 7)))
		}()
	}
}

func (w world) plan(t *testing.T) placement.Result {
	result, err := placement.Plan(w.Hosts, w.Shards)
	require.NoError(t, err)
	return result
}

func (w world) String() string {
	text, _ := json.Marshal(w)
	return string(text)
}

// each calls visit with every way to give hosts to the groups that breaks no rule, complete or not.
func (a ask) each(hosts []placement.Host, visit func(chosen [][]placement.Host)) {
	chosen := make([][]placement.Host, len(a.groups))
	var assign func(rest []placement.Host)
	assign = func(rest []placement.Host) {
		if len(rest) == 0 {
			visit(chosen)
			return
		}
		assign(rest[1:])
		for i, g := range a.groups {
			clashes := i == 0 && slices.ContainsFunc(chosen[0], func(o placement.Host) bool { return a.clash(o, rest[0]) })
			if len(chosen[i]) < g.count && a.fits(g, rest[0]) && !clashes {
				chosen[i] = append(chosen[i], rest[0])
				assign(rest[1:])
				chosen[i] = chosen[i][:len(chosen[i])-1]
			}
		}
	}
	assign(hosts)
}

// most returns the most members that fit, and the most non-voters that fit beside so many.
func (a ask) most(hosts []placement.Host) (members, nonVoters int) {
	a.each(hosts, func(chosen [][]placement.Host) {
		if m, n := len(chosen[0]), len(slices.Concat(chosen[1:]...)); m > members || m == members && n > nonVoters {
			members, nonVoters = m, n
		}
	})
	return members, nonVoters
}

func (w world) hostsOf(s placement.Shard, group string) (hosts []placement.Host) {
	for _, r := range s.Replicas {
		if r.Group == group {
			hosts = append(hosts, w.host(r.Host))
		}
	}
	return hosts
}

func missing(result placement.Result, shard, group string) int {
	for _, u := range result.Unplaced {
		if u.Shard == shard && u.Group == group {
			return u.Missing
		}
	}
	return 0
}

func TestPlacesAsMuchAsBruteForce(t *testing.T) {
	forAll(t, func(t *testing.T, r *rand.Rand) {
		w := randomWorld(r, 1+r.IntN(4)).avoiding(r)
		result := w.plan(t)
		for _, u := range result.Unplaced {
			require.Equal(t, placement.CauseImpossible, u.Cause, w)
		}
		for i, s := range result.Shards {
			a := w.asks[i]
			// What an unmatched group keeps counts toward nothing, and takes up its host.
			kept := a.kept(w.Hosts, s)
			s.Replicas = slices.DeleteFunc(s.Replicas, func(r placement.Replica) bool { return slices.Contains(kept, r) })
			members, _ := a.most(w.Hosts)
			_, nonVoters := a.most(w.without(kept))
			valid, _ := a.most(w.hostsOf(s, "member"))
			require.Equal(t, members, valid, "%s of %s", s.ID, w)
			require.Equal(t, a.groups[0].count-members, missing(result, s.ID, "member"), w)

			placed, known := 0, len(w.hostsOf(s, "member"))+len(w.hostsOf(s, "cover"))
			for _, g := range a.groups[1:] {
				hosts := w.hostsOf(s, g.name)
				require.Len(t, hosts, g.count-missing(result, s.ID, g.name), w)
				require.False(t, slices.ContainsFunc(hosts, func(h placement.Host) bool { return !a.fits(g, h) }), w)
				placed += len(hosts)
			}
			require.Len(t, s.Replicas, known+placed, w)
			if members == a.groups[0].count {
				require.Len(t, w.hostsOf(s, "member"), members, w)
				if len(a.kept(w.Hosts, w.Shards[i])) == 0 || len(a.vary) <= 1 { // or else it does not search
					require.Equal(t, nonVoters, placed, "%s of %s", s.ID, w)
				}
			}
			for _, h := range w.without(kept) {
				at := slices.IndexFunc(s.Replicas, func(r placement.Replica) bool { return r.Host == h.ID })
				if a.cover != nil && a.fits(*a.cover, h) {
					require.GreaterOrEqual(t, at, 0, w)
				} else {
					require.True(t, at < 0 || s.Replicas[at].Group != "cover", w)
				}
			}
		}
	})
}

func TestGroupThatMatchesNoHostLosesNothing(t *testing.T) {
	forAll(t, func(t *testing.T, r *rand.Rand) {
		w := randomWorld(r, 1+r.IntN(4)).avoiding(r)
		for i, s := range w.plan(t).Shards {
			a, kept := w.asks[i], w.asks[i].kept(w.Hosts, w.Shards[i])
			elsewhere, _ := a.most(w.without(kept))
			for _, r := range kept {
				promoted := slices.Contains(s.Replicas, placement.Replica{Host: r.Host, Group: "member"})
				require.True(t, slices.Contains(s.Replicas, r) || promoted && (elsewhere < a.groups[0].count || len(a.vary) > 1), w)
			}
			if a.unmatched(a.groups[0], w.Hosts) {
				require.ElementsMatch(t, w.hostsOf(w.Shards[i], "member"), w.hostsOf(s, "member"), w)
			}
		}
	})
}

func TestAvoidedHostIsUsedOnlyForWantOfAFreeOne(t *testing.T) {
	forAll(t, func(t *testing.T, r *rand.Rand) {
		w := randomWorld(r, 1+r.IntN(4)).avoiding(r)
		result := w.plan(t)
		for i, s := range result.Shards {
			a := w.asks[i]
			free := w.without(slices.DeleteFunc(slices.Clone(s.Replicas), func(r placement.Replica) bool {
				return r.Group == "cover" && a.cover != nil && !a.unmatched(*a.cover, w.Hosts)
			}))
			for n, g := range a.groups {
				if n == 0 && missing(result, s.ID, "member") > 0 {
					continue // it moves none
				}
				hosts := w.hostsOf(s, g.name)
				for _, h := range hosts {
					require.False(t, slices.Contains(s.Avoid, h.ID) && slices.ContainsFunc(free, func(f placement.Host) bool {
						clashes := n == 0 && slices.ContainsFunc(hosts, func(o placement.Host) bool { return o.ID != h.ID && a.clash(o, f) })
						return a.fits(g, f) && !clashes && !slices.Contains(s.Avoid, f.ID)
					}), "%s on %s in %s", s.ID, h.ID, w)
				}
			}
		}
	})
}

func TestMovesAreSafeAndLeadToTheResult(t *testing.T) {
	forAll(t, func(t *testing.T, r *rand.Rand) {
		w := randomWorld(r, 1+r.IntN(4)).avoiding(r)
		result := w.plan(t)
		for i, s := range w.Shards {
			groupOn, deleting := map[string]string{}, false
			for _, r := range s.Replicas {
				groupOn[r.Host] = r.Group
			}
			moves := slices.DeleteFunc(slices.Clone(result.Moves), func(m placement.Move) bool { return m.Shard != s.ID })
			for n, m := range moves {
				require.NotEmpty(t, m.Reason)
				if m.Action == placement.ActionCreate {
					require.NotContains(t, groupOn, m.Host, w)
					require.False(t, deleting, "a creation after a deletion in %s", w)
					groupOn[m.Host] = m.Group
					continue
				}
				require.Equal(t, groupOn[m.Host], m.Group, w)
				delete(groupOn, m.Host)
				deleting = deleting || n+1 == len(moves) || moves[n+1].Host != m.Host
				staying := 0
				for id, group := range groupOn {
					if h := w.host(id); group == "member" && !h.Down && !h.Drain {
						staying++
					}
				}
				require.True(t, m.Group != "member" || staying >= w.asks[i].groups[0].count, "%v leaves too few in %s", m, w)
			}
			want := []placement.Replica{}
			for _, id := range slices.Sorted(maps.Keys(groupOn)) {
				want = append(want, placement.Replica{Host: id, Group: groupOn[id]})
			}
			require.Equal(t, want, result.Shards[i].Replicas, w)
		}
	})
}

func TestResultIsFinalAndIgnoresOrder(t *testing.T) {
	forAll(t, func(t *testing.T, r *rand.Rand) {
		w := randomWorld(r, 1+r.IntN(8)).avoiding(r)
		given := w.String()
		result := w.plan(t)
		require.Equal(t, given, w.String(), "the input was changed")

		again := world{Hosts: w.Hosts, Shards: result.Shards}.plan(t)
		require.Empty(t, again.Moves, w)
		require.Equal(t, result.Unplaced, again.Unplaced, w)

		slices.Reverse(w.Hosts)
		slices.Reverse(w.Shards)
		for _, s := range w.Shards {
			slices.Reverse(s.Replicas)
		}
		require.Equal(t, result, w.plan(t), w)
	})
}

// A lone shard gains nothing by balance on equal hosts, so every move must be one that its tags force.
func TestKeepsAsManyMembersAsBruteForce(t *testing.T) {
	forAll(t, func(t *testing.T, r *rand.Rand) {
		w := randomWorld(r, 1)
		a := ask{groups: w.asks[0].groups[:1], vary: w.asks[0].vary}
		w.Shards[0].Tags = a.tags()
		for i := range w.Hosts {
			w.Hosts[i].Capacity = 1
		}
		had, most, fewest := w.hostsOf(w.Shards[0], "member"), 0, 0
		a.each(w.Hosts, func(chosen [][]placement.Host) {
			created := 0
			for _, h := range chosen[0] {
				if !slices.ContainsFunc(had, func(o placement.Host) bool { return o.ID == h.ID }) {
					created++
				}
			}
			if n := len(chosen[0]); n > most || n == most && created < fewest {
				most, fewest = n, created
			}
		})
		require.Equal(t, fewest, creations(w.plan(t)), w)
	})
}

func TestSpreadsAGroupAsEvenlyAsBruteForce(t *testing.T) {
	unevenness := func(hosts []placement.Host) (sum int) {
		for _, x := range hosts {
			for _, y := range hosts {
				if x.Tags["zone"] == y.Tags["zone"] {
					sum++
				}
			}
		}
		return sum
	}
	forAll(t, func(t *testing.T, r *rand.Rand) {
		w := randomWorld(r, 3)
		a := ask{groups: []group{w.asks[0].groups[0], {"read", 2 + r.IntN(3), oneOf(r, "", "ssd")}}, vary: []string{"zone"}}
		w.Shards[0].Tags = a.tags()
		least := -1
		a.each(w.Hosts, func(chosen [][]placement.Host) {
			if u := unevenness(chosen[1]); len(chosen[0]) == a.groups[0].count && len(chosen[1]) == a.groups[1].count && (least < 0 || u < least) {
				least = u
			}
		})
		if least >= 0 {
			require.Equal(t, least, unevenness(w.hostsOf(w.plan(t).Shards[0], "read")), w)
		}
	})
}

// On hosts that any replica may use, the plan is as even as any, and no plan as even has fewer moves.
func TestBalancesAsWellAsBruteForce(t *testing.T) {
	forAll(t, func(t *testing.T, r *rand.Rand) {
		var w world
		for i := range 2 + r.IntN(3) {
			w.Hosts = append(w.Hosts, placement.Host{ID: fmt.Sprint("h", i)})
		}
		a := ask{groups: []group{{"member", 1 + r.IntN(2), ""}}}
		for i := range 1 + r.IntN(4) {
			s := placement.Shard{ID: fmt.Sprint("s", i), Tags: a.tags()}
			for _, h := range r.Perm(max(2, len(w.Hosts)-r.IntN(2)))[:a.groups[0].count] {
				s.Replicas = append(s.Replicas, placement.Replica{Host: w.Hosts[h].ID, Group: "member"})
			}
			w.Shards = append(w.Shards, s)
		}
		squares := func(load map[string]int) (sum int) {
			for _, n := range load {
				sum += n * n
			}
			return sum
		}
		best, load := [2]int{1 << 30}, map[string]int{}
		var place func(shards []placement.Shard, moves int)
		place = func(shards []placement.Shard, moves int) {
			if len(shards) == 0 {
				if got := [2]int{squares(load), moves}; slices.Compare(got[:], best[:]) < 0 {
					best = got
				}
				return
			}
			a.each(w.Hosts, func(chosen [][]placement.Host) {
				if len(chosen[0]) < a.groups[0].count {
					return
				}
				created := 0
				for _, h := range chosen[0] {
					load[h.ID]++
					if !slices.Contains(shards[0].Replicas, placement.Replica{Host: h.ID, Group: "member"}) {
						created++
					}
				}
				place(shards[1:], moves+created)
				for _, h := range chosen[0] {
					load[h.ID]--
				}
			})
		}
		place(w.Shards, 0)
		result := w.plan(t)
		require.Equal(t, best, [2]int{squares(loads(result.Shards)), creations(result)}, w)
	})
}

func TestEqualHostsEndWithinOneReplica(t *testing.T) {
	forAll(t, func(t *testing.T, r *rand.Rand) {
		w := randomWorld(r, 1+r.IntN(12))
		twin := w.Hosts[0]
		twin.ID = "twin"
		w.Hosts = append(w.Hosts, twin)
		result := w.plan(t)
		// A shard that is short of members can move none.
		if short := slices.ContainsFunc(result.Unplaced, func(u placement.Unplaced) bool { return u.Group == "member" }); !short {
			load := loads(result.Shards)
			require.InDelta(t, load["h0"], load["twin"], 1, w)
		}
	})
}
