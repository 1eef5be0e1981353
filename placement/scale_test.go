package placement_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/placement"
)

// zoned returns n equal hosts, dealt in turn to three zones and in tens to racks.
func zoned(n int) (hosts []placement.Host) {
	for i := range n {
		hosts = append(hosts, placement.Host{ID: fmt.Sprint("h", i), Tags: map[string]string{
			"zone": fmt.Sprint("z", i%3), "rack": fmt.Sprint("z", i%3, "r", i/30),
		}})
	}
	return hosts
}

func alike(n int, tags map[string]string) (shards []placement.Shard) {
	for i := range n {
		shards = append(shards, placement.Shard{ID: fmt.Sprint("s", i), Tags: tags})
	}
	return shards
}

var threeZones = map[string]string{"placement:member": "3", "placement:vary": "zone"}

func plan(t testing.TB, hosts []placement.Host, shards []placement.Shard) placement.Result {
	t.Helper()
	result, err := placement.Plan(hosts, shards)
	require.NoError(t, err)
	return result
}

func loads(shards []placement.Shard) map[string]int {
	load := map[string]int{}
	for _, s := range shards {
		for _, r := range s.Replicas {
			load[r.Host]++
		}
	}
	return load
}

func creations(r placement.Result) (n int) {
	for _, m := range r.Moves {
		if m.Action == placement.ActionCreate {
			n++
		}
	}
	return n
}

// fewestMoves returns how many replicas must move for the hosts of each zone to be within one.
func fewestMoves(hosts []placement.Host, shards []placement.Shard) (moves int) {
	for _, zone := range loadsByZone(hosts, shards) {
		total := 0
		for _, n := range zone {
			total += n
		}
		for i, n := range slices.Backward(zone) { // the heaviest keep the odd ones
			moves += max(0, n-(total+i)/len(zone))
		}
	}
	return moves
}

func loadsByZone(hosts []placement.Host, shards []placement.Shard) [][]int {
	load, zones := loads(shards), map[string][]int{}
	for _, h := range hosts {
		zones[h.Tags["zone"]] = append(zones[h.Tags["zone"]], load[h.ID])
	}
	for _, zone := range zones {
		slices.Sort(zone)
	}
	return slices.Collect(maps.Values(zones))
}

func TestTenThousandShardsAndATenthMoreHosts(t *testing.T) {
	shards := alike(10_000, threeZones)
	for _, hosts := range [][]placement.Host{zoned(1000), zoned(1100)} {
		result := plan(t, hosts, shards)
		assert.Empty(t, result.Unplaced)
		for _, zone := range loadsByZone(hosts, result.Shards) {
			assert.LessOrEqual(t, zone[len(zone)-1]-zone[0], 1)
		}
		if len(shards[0].Replicas) > 0 {
			assert.Equal(t, fewestMoves(hosts, shards), creations(result))
		}
		shards = result.Shards
		assert.Empty(t, plan(t, hosts, shards).Moves)
	}
}

func BenchmarkPlan(b *testing.B) {
	racks := map[string]string{"placement:member": "3", "placement:vary": "zone;rack", "placement:replica:read": "4"}
	for _, c := range []struct {
		name         string
		shards       int
		tags         map[string]string
		before, then int // hosts
	}{
		{"from nothing", 10_000, threeZones, 0, 1000},
		{"from nothing", 100_000, threeZones, 0, 1000},
		{"a tenth more hosts", 10_000, threeZones, 1000, 1100},
		{"a tenth more hosts", 100_000, threeZones, 1000, 1100},
		{"a third more of few hosts", 100_000, threeZones, 9, 12},
		{"again", 10_000, threeZones, 1000, 1000},
		{"two keys and four non-voters", 10_000, racks, 0, 1000},
	} {
		b.Run(fmt.Sprint(c.name, "/", c.shards), func(b *testing.B) {
			hosts, shards := zoned(c.then), plan(b, zoned(c.before), alike(c.shards, c.tags)).Shards
			b.ReportAllocs()
			var result placement.Result
			for b.Loop() {
				result = plan(b, hosts, shards)
			}
			b.ReportMetric(float64(creations(result)), "created")
			if c.before > 0 {
				b.ReportMetric(float64(fewestMoves(hosts, shards)), "fewest")
			}
		})
	}
}
