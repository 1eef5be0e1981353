package route

import "math/rand/v2"

// Seed makes the picks repeatable, for one goroutine.
func (p *Picker) Seed(seed uint64) { p.random = rand.New(rand.NewPCG(seed, 0)).Uint64N }
