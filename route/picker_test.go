package route_test

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/route"
)

type changing struct{ atomic.Pointer[route.Table] }

func (c *changing) Table() (*route.Table, error) { return c.Load().Table() }

func picks(t *testing.T, n int, instances ...route.Instance) map[string]int {
	p, counts := route.NewPicker(table(t, instances...), route.Query{Service: "DB"}), map[string]int{}
	p.Seed(1)
	for range n {
		in, err := p.Pick()
		require.NoError(t, err)
		counts[in.Node]++
	}
	return counts
}

func TestPicksFollowTheWeights(t *testing.T) {
	counts := picks(t, 22000, instance("a", 10, 1), instance("b", 20, 2, route.Warning), instance("c", 10, 1),
		instance("dead", 50, 50, route.Critical), instance("zero", 50, 0, route.Warning))
	t.Log(counts)
	assert.Len(t, counts, 3)
	for node, want := range map[string]int{"a": 10000, "b": 2000, "c": 10000} {
		assert.InDelta(t, want, counts[node], 220, node) // three standard deviations of a and c
	}

	counts = picks(t, 1000, instance("x", 9, 0, route.Warning), instance("y", 1, 0, route.Warning), instance("dead", 1, 1, route.Maintenance))
	assert.Len(t, counts, 2)
	assert.InDelta(t, 500, counts["x"], 50, "with nothing else left, weight 0 is shared evenly")
}

func TestAPickerFollowsItsSource(t *testing.T) {
	var source changing
	p := route.NewPicker(&source, route.Query{OnlyPassing: true})
	_, err := p.Pick()
	assert.ErrorIs(t, err, route.ErrOutdated)
	source.Store(table(t, instance("a", 1, 1, route.Warning)))
	_, err = p.Pick()
	assert.ErrorIs(t, err, route.ErrNoInstance)

	// However the goroutines interleave, none gets an instance of a Table that was replaced before it asked.
	source.Store(table(t, instance("0", 1, 1)))
	var (
		stored  atomic.Int64
		pickers sync.WaitGroup
	)
	for range 4 {
		pickers.Go(func() {
			for range 2000 {
				least := int(stored.Load())
				in, err := p.Pick()
				assert.NoError(t, err)
				assert.GreaterOrEqual(t, in.Weights.Passing, least)
			}
		})
	}
	for n := 1; n <= 200; n++ {
		source.Store(table(t, instance("a", n, 1)))
		stored.Store(int64(n))
	}
	pickers.Wait()
}

func TestAPickDoesNotAllocate(t *testing.T) {
	for _, p := range []*route.Picker{
		route.NewPicker(table(t, tagged(instance("a", 1, 1, route.Passing), "x"), instance("b", 2, 2)), route.Query{}),
		route.NewPicker(table(t), route.Query{}),
		route.NewPicker(looks(t, route.FeedOptions{}, healthyState()), route.Query{}),
	} {
		assert.Zero(t, testing.AllocsPerRun(1000, func() { _, _ = p.Pick() }))
	}
}

func BenchmarkPick(b *testing.B) {
	for _, n := range []int{5, 50, 5000} {
		var instances []route.Instance
		for i := range n {
			instances = append(instances, instance(fmt.Sprint("n", i), 1+i%100, 1))
		}
		p := route.NewPicker(table(b, instances...), route.Query{})
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if _, err := p.Pick(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
