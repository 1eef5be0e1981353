package weighted_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/route/internal/weighted"
)

// slowOrder is the obvious way to draw positions without putting them back.
func slowOrder(weights []int, random weighted.Random) (order []int) {
	for _, zeros := range []bool{false, true} {
		var tickets []int
		for i, w := range weights {
			if zeros && w == 0 {
				tickets = append(tickets, i)
			} else if !zeros {
				tickets = append(tickets, slices.Repeat([]int{i}, w)...)
			}
		}
		for len(tickets) > 0 {
			winner := tickets[random(uint64(len(tickets)))]
			order, tickets = append(order, winner), slices.DeleteFunc(tickets, func(i int) bool { return i == winner })
		}
	}
	return order
}

func TestDrawsAgreeWithTheSlowWay(t *testing.T) {
	for seed := range uint64(300) {
		seeded := func() weighted.Random { return rand.New(rand.NewPCG(seed, 1)).Uint64N }
		random := rand.New(rand.NewPCG(seed, 0))
		var positions, weights []int
		for i := range 1 + random.IntN(70) {
			positions, weights = append(positions, i), append(weights, random.IntN(1+int(seed%9)))
		}
		u, want := weighted.New(positions, func(i int) int { return weights[i] }), slowOrder(weights, seeded())

		for range u.Order(random.Uint64N) { // an order that is cut short must leave no trace
			if random.IntN(4) == 0 {
				break
			}
		}
		require.Equal(t, want[0], u.Draw(seeded()), weights)
		require.Equal(t, want, slices.Collect(u.Order(seeded())), weights)
		require.Equal(t, want, slices.Collect(u.Order(seeded())), weights)
	}
}
