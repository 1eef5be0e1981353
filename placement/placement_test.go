package placement_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/placement"
)

func Example() {
	hosts := []placement.Host{
		{ID: "a1", Tags: map[string]string{"zone": "a"}},
		{ID: "b1", Tags: map[string]string{"zone": "b"}, Down: true},
		{ID: "b2", Tags: map[string]string{"zone": "b"}},
		{ID: "c1", Tags: map[string]string{"zone": "c"}},
	}
	orders := placement.Shard{
		ID:       "orders",
		Tags:     map[string]string{"placement:member": "3", "placement:vary": "zone"},
		Replicas: []placement.Replica{{Host: "a1", Group: "member"}, {Host: "b1", Group: "member"}, {Host: "c1", Group: "member"}},
	}
	result, err := placement.Plan(hosts, []placement.Shard{orders})
	if err != nil {
		panic(err)
	}
	for _, m := range result.Moves {
		fmt.Printf("%s %s on %s: %s\n", m.Action, m.Group, m.Host, m.Reason)
	}
	// Output:
	// create member on b2: it replaces another
	// delete member on b1: its host is down
}

// hosts reads "a1 zone=a down, b1 zone=b".
func hosts(text string) (list []placement.Host) {
	for host := range strings.SplitSeq(text, ",") {
		words := strings.Fields(host)
		h := placement.Host{ID: words[0], Tags: tags(strings.Join(words[1:], " "), "")}
		_, h.Down = h.Tags["down"]
		_, h.Drain = h.Tags["drain"]
		list = append(list, h)
	}
	return list
}

func tags(text, prefix string) map[string]string {
	tags := map[string]string{}
	for _, tag := range strings.Fields(text) {
		key, value, _ := strings.Cut(tag, "=")
		tags[prefix+key] = value
	}
	return tags
}

// shard reads "member=3 vary=zone" and "a1 b1:read".
func shard(placementTags, replicas string) placement.Shard {
	s := placement.Shard{ID: "s", Tags: tags(placementTags, "placement:")}
	for _, r := range strings.Fields(replicas) {
		host, group, named := strings.Cut(r, ":")
		if !named {
			group = "member"
		}
		s.Replicas = append(s.Replicas, placement.Replica{Host: host, Group: group})
	}
	return s
}

func story(r placement.Result) (lines []string) {
	for _, m := range r.Moves {
		if m.Action == placement.ActionCreate {
			lines = append(lines, fmt.Sprintf("+%s:%s", m.Host, m.Group))
		} else {
			lines = append(lines, fmt.Sprintf("-%s:%s %s", m.Host, m.Group, m.Reason))
		}
	}
	for _, u := range r.Unplaced {
		lines = append(lines, fmt.Sprintf("%s lacks %d, %s", u.Group, u.Missing, u.Reason))
	}
	return lines
}

func TestMovesAndTheirReasons(t *testing.T) {
	for name, c := range map[string]struct {
		hosts, tags, replicas string
		want                  []string
	}{
		"filters by value and by key": {
			"a r=eu, b r=us, c r=us ssd", "member=1;r=us;ssd", "a",
			[]string{"+c:member", "-a:member its host does not match the tags"}},
		"a host without the vary tag is not used": {
			"a, b z=1", "member=1 vary=z cover=", "", []string{"+b:member"}},
		"down, draining and unlisted hosts": {
			"a down, b drain, d, e, f", "member=3", "a b c",
			[]string{"+d:member", "+e:member", "+f:member",
				"-a:member its host is down", "-b:member its host is draining", "-c:member its host is not listed"}},
		"excess and undesired": {
			"a, b, c, d", "member=1 replica:read=0", "a b c:read d:old",
			[]string{"-b:member the group is over its count", "-c:read the group is over its count", "-d:old no tag asks for its group"}},
		"members that share a zone": {
			"a z=1, b z=1, c z=2", "member=2 vary=z", "a b", []string{"+c:member", "-b:member it shares its z with another member"}},
		"a dead member stays while nothing can replace it": {
			"a z=1, b z=1, c z=2 down", "member=2 vary=z", "a c",
			[]string{"member lacks 1, impossible: no 2 of the usable hosts differ in z"}},
		"one replacement is not enough for two": {
			"a, b drain, c drain, d", "member=3", "a b c",
			[]string{"+d:member", "member lacks 1, impossible: it needs 3 hosts that match the tags and are neither down nor draining, and has 2"}},
		"a member takes over a host that was covered": {
			"a down, b, c", "member=2 cover=", "a b c:cover",
			[]string{"-c:cover the replica on this host changes to the group member", "+c:member", "-a:member its host is down"}},
		"members come first": {
			"a, b", "member=2 replica:read=1", "a b:read",
			[]string{"-b:read the replica on this host changes to the group member", "+b:member",
				"read lacks 1, impossible: the shard's other replicas need the hosts that match"}},
		"a member makes way if it can": {
			"a ssd, b", "member=1 replica:read=1;ssd", "a",
			[]string{"+b:member", "-a:member the replica on this host changes to the group read", "+a:read"}},
		"the first choice is a dead end": {
			"a z=1 r=1, b z=1 r=2, c z=2 r=1", "member=2 vary=z;r", "a",
			[]string{"+b:member", "+c:member", "-a:member the load or the spread is better without it"}},
		"a misspelt filter": {
			"a, b class=storage, c class=storage drain", "member=1 replica:read=1;class=stroage", "a b:read c:read",
			[]string{`read lacks 1, impossible: no host matches "class=stroage", so the group keeps what it has`}},
		"a misspelt filter of the members": {
			"a ssd, b ssd, c ssd down", "member=1;sdd", "a b c",
			[]string{`member lacks 1, impossible: no host matches "sdd", so the group keeps what it has`}},
		"a misspelt filter of the cover": {
			"a, b ssd", "member=1 cover=sdd", "a b:cover",
			[]string{`cover lacks 0, impossible: no host matches "sdd", so the group keeps what it has`}},
		"a misspelt vary key": {
			"a zone=1, b zone=2", "member=1 replica:read=1 vary=zoen", "a b:read",
			[]string{`member lacks 1, impossible: no host matches "zoen", so the group keeps what it has`,
				`read lacks 1, impossible: no host matches "zoen", so the group keeps what it has`}},
		"a misspelt filter does not hold up a repair": {
			"a down, b", "member=1 replica:read=1;sdd", "a b:read",
			[]string{"-b:read the replica on this host changes to the group member", "+b:member", "-a:member its host is down",
				`read lacks 1, impossible: no host matches "sdd", so the group keeps what it has`}},
		"nor does a repair take from that group needlessly": {
			"a down z=1 r=1, b z=1 r=1, c z=1 r=1, d z=1 r=1", "member=1 vary=z;r cover=sdd", "a b:cover d:cover",
			[]string{"+c:member", "-a:member its host is down", `cover lacks 0, impossible: no host matches "sdd;z;r", so the group keeps what it has`}},
		"a count of 0 is no misspelling": {
			"a, b", "member=1 replica:read=0;sdd", "a b:read", []string{"-b:read its host does not match the tags"}},
		"nothing to cover": {"a", "member=1 cover=ssd", "a", nil},
		"marked for deletion": {
			"a, b down, c", "member=3 cover= delete=s", "a b:read",
			[]string{"-a:member the shard is marked for deletion", "-b:read the shard is marked for deletion"}},
	} {
		assert.Equal(t, c.want, story(plan(t, hosts(c.hosts), []placement.Shard{shard(c.tags, c.replicas)})), name)
	}
}

func TestBadShardIsLeftAloneAndTheOthersGoOn(t *testing.T) {
	for want, tags := range map[string]map[string]string{
		`tag "placement:member=three": the count "three" is no whole number from 1 to 1000`: {"placement:member": "three"},
		`tag "placement:member=1001"`:                                                {"placement:member": "1001"},
		`tag "placement:member=0"`:                                                   {"placement:member": "0"},
		`tag "placement:member="`:                                                    {"placement:member": ""},
		`tag "placement:member=3,zone=a"`:                                            {"placement:member": "3,zone=a"},
		`tag "placement:member=3;=a": the filter "=a" has no`:                        {"placement:member": "3;=a"},
		`tag "placement:members=1": it is none of`:                                   {"placement:members": "1"},
		`tag "Placement:replica:read=1": it is none of`:                              {"placement:member": "1", "Placement:replica:read": "1"},
		`tag "placement:replica:read=-1"`:                                            {"placement:member": "1", "placement:replica:read": "-1"},
		`tag "placement:replica:=1": the group needs a name`:                         {"placement:member": "1", "placement:replica:": "1"},
		`the name member is reserved`:                                                {"placement:member": "1", "placement:replica:member": "1"},
		`the name cover is reserved`:                                                 {"placement:member": "1", "placement:replica:cover": "1"},
		`tag "placement:vary=": it needs the key`:                                    {"placement:member": "1", "placement:vary": ""},
		`tag "placement:vary=zone=a": it takes keys`:                                 {"placement:member": "1", "placement:vary": "zone=a"},
		`"zone!=a" is neither key=value`:                                             {"placement:member": "1", "placement:replica:read": "1;zone!=a"},
		`"zone==a" is neither key=value`:                                             {"placement:member": "1", "placement:cover": "zone==a"},
		`"!ssd" is neither key=value`:                                                {"placement:member": "1;!ssd"},
		`"zone,rack" has a comma`:                                                    {"placement:member": "1", "placement:vary": "zone,rack"},
		`tag "placement:delete=true": to delete the shard, the value must be its ID`: {"placement:member": "1", "placement:delete": "true"},
		`tag "placement:delete=": to delete`:                                         {"placement:member": "1", "placement:delete": ""},
		`tag "placement:vray=z"`:                                                     {"placement:delete": "bad", "placement:vray": "z"},
		`it has no tag placement:member`:                                             {"placement:replica:read": "0", "owner": "billing"},
	} {
		bad := shard("", "a b c:read gone")
		bad.ID, bad.Tags = "bad", tags
		result := plan(t, hosts("a down, b, c, d"), []placement.Shard{bad, shard("member=1", "")})
		assert.Equal(t, []placement.Move{{Action: "create", Shard: "s", Host: "d", Group: "member", Reason: "the group is short of its count"}}, result.Moves, want)
		assert.Equal(t, bad, result.Shards[0])
		require.Len(t, result.Unplaced, 1)
		assert.Equal(t, placement.CauseInvalid, result.Unplaced[0].Cause)
		assert.Contains(t, result.Unplaced[0].Reason, want)

		_, err := bad.Voters()
		assert.EqualError(t, err, result.Unplaced[0].Reason)
		assert.ErrorContains(t, err, `shard "bad"`)
	}
}

func TestReplicaLeavesAnAvoidedHostIfAnotherIsFree(t *testing.T) {
	s := shard("member=2 vary=z", "a b")
	s.Avoid = []string{"a", "b", "gone"}
	assert.Equal(t, []string{"+c:member", "-a:member the shard avoids its host"}, story(plan(t, hosts("a z=1, b z=2, c z=1"), []placement.Shard{s})))
}

func TestBadReplicasStopTheirShard(t *testing.T) {
	for replicas, want := range map[string]string{"a a:read": `it has two replicas on "a"`, "a:": `the replica on "a" has no group`, ":read": "a replica has no host"} {
		assert.Equal(t, []string{` lacks 0, shard "s": ` + want}, story(plan(t, hosts("a, b"), []placement.Shard{shard("member=2", replicas)})))
	}
}

func TestTagsAsPeopleTypeThem(t *testing.T) {
	s := placement.Shard{ID: "s", Tags: map[string]string{"placement:member": " 2 ; r = us ;", "placement:vary": "z; z ;"}}
	assert.Equal(t, []string{"+a:member", "+d:member"}, story(plan(t, hosts("a r=us z=1, b r=us z=1, c r=eu z=2, d r=us z=2"), []placement.Shard{s})))
	members, err := s.Voters()
	require.NoError(t, err)
	assert.Equal(t, 2, members)
}

func TestEmptyHostListDeletesNothing(t *testing.T) {
	s := shard("member=1 replica:read=1", "a b c:read d:old")
	result := plan(t, nil, []placement.Shard{s})
	assert.Empty(t, result.Moves)
	assert.Equal(t, []placement.Shard{s}, result.Shards)
	assert.Len(t, result.Unplaced, 2)
}

func TestBadLists(t *testing.T) {
	for want, c := range map[string]struct {
		hosts  []placement.Host
		shards []placement.Shard
	}{
		`placement: host "a" is listed twice`:                                  {hosts: hosts("a, b, a")},
		`placement: a host has no ID`:                                          {hosts: []placement.Host{{}}},
		`placement: shard "s" is listed twice`:                                 {shards: []placement.Shard{{ID: "s"}, {ID: "s"}}},
		`placement: host "a": the capacity must be a positive number, not -1`:  {hosts: []placement.Host{{ID: "a", Capacity: -1}}},
		`placement: host "a": the capacity must be a positive number, not NaN`: {hosts: []placement.Host{{ID: "a", Capacity: math.NaN()}}},
	} {
		_, err := placement.Plan(c.hosts, c.shards)
		assert.EqualError(t, err, want)
	}
}

func TestLoadFollowsCapacity(t *testing.T) {
	pool := []placement.Host{{ID: "a"}, {ID: "b", Capacity: 2.5}, {ID: "c", Capacity: 0.5}}
	placed := plan(t, pool, alike(400, tags("member=1", "placement:"))).Shards
	assert.Equal(t, map[string]int{"a": 100, "b": 250, "c": 50}, loads(placed))

	pool[0].Capacity = 5
	result := plan(t, pool, placed)
	assert.Equal(t, map[string]int{"a": 250, "b": 125, "c": 25}, loads(result.Shards))
	assert.Equal(t, 150, creations(result))
}

func TestMembersSpreadOverHostsThatAreAllCovered(t *testing.T) {
	shards := alike(12, tags("member=1 cover=", "placement:"))
	for _, pool := range []string{"a, b, c", "a, b, c, d"} {
		shards = plan(t, hosts(pool), shards).Shards
		members := map[string]int{}
		for _, s := range shards {
			for _, r := range s.Replicas {
				if r.Group == "member" {
					members[r.Host]++
				}
			}
		}
		for _, h := range hosts(pool) {
			assert.Equal(t, 12/len(hosts(pool)), members[h.ID])
		}
	}
}

func TestSearchAmongAThousandHosts(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	seven := alike(3, tags("member=7 vary=x;y;z", "placement:"))

	// Every host has one of two values for one of the keys, so six members are the most.
	var pool []placement.Host
	for i := range 1000 {
		values := []int{2 + r.IntN(50), 2 + r.IntN(50), 2 + r.IntN(50)}
		values[i%3] = r.IntN(2)
		pool = append(pool, hosts(fmt.Sprintf("h%d x=%d y=%d z=%d", i, values[0], values[1], values[2]))...)
	}
	result := plan(t, pool, seven)
	require.Len(t, result.Unplaced, len(seven))
	assert.Equal(t, placement.Unplaced{Shard: "s0", Group: "member", Missing: 1, Cause: placement.CauseBudget,
		Reason: "past the search budget: no way was found to place all with members that differ in x and y and z, though there may be one"}, result.Unplaced[0])
	assert.Empty(t, plan(t, pool, result.Shards).Moves)

	// Two zones have one rack between them. The search sees that at once, among any number of others.
	pool = hosts("p x=p y=shared z=p, q x=q y=shared z=q")
	for i := range 1000 {
		pool = append(pool, hosts(fmt.Sprintf("h%d x=%d y=%d z=%d", i, i%5, i%100, i))...)
	}
	assert.Equal(t, placement.CauseImpossible, plan(t, pool, seven).Unplaced[0].Cause)
	assert.Empty(t, plan(t, append(pool, hosts("r x=q y=0 z=r")...), seven).Unplaced)
}

func TestLargestCounts(t *testing.T) {
	var pool []placement.Host
	for i := range 2000 {
		pool = append(pool, hosts(fmt.Sprintf("h%d rack=%d", i, i/2))...)
	}
	result := plan(t, pool, []placement.Shard{shard("member=1000 vary=rack replica:read=1000", "")})
	assert.Empty(t, result.Unplaced)
	assert.Len(t, result.Moves, 2000)
}

func FuzzTags(f *testing.F) {
	f.Add("placement:replica:read", "2;z=1", "2;ssd")
	f.Add("placement:vary", "z;r", "3")
	f.Add("placement:cover", "z=2", "1")
	f.Add("placement:delete", "s", "1")
	f.Fuzz(func(t *testing.T, key, value, member string) {
		s := shard("", "a b c:read d:cover")
		s.Tags = map[string]string{"placement:member": member}
		s.Tags[key] = value
		pool := hosts("a z=1 r=1 ssd, b z=1 r=2, c z=2 r=1 ssd, d z=3 r=3 down, e z=3 r=2")
		result := plan(t, pool, []placement.Shard{s})
		if _, err := s.Voters(); err != nil {
			for _, m := range result.Moves {
				require.Equal(t, placement.ActionCreate, m.Action)
			}
		}
		require.Empty(t, plan(t, pool, result.Shards).Moves)
	})
}
