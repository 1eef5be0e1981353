package route

import (
	"errors"
	"math/rand/v2"
	"slices"

	"github.com/autopilot/autopilot/route/internal/derived"
	"github.com/autopilot/autopilot/route/internal/weighted"
)

// ErrNoInstance means that no instance matches a Picker's Query.
var ErrNoInstance = errors.New("no instance is fit to serve")

// A Picker chooses among the current instances at random, by weight. It is safe for concurrent use.
type Picker struct {
	matches *derived.Value[Table, *weighted.Set[Instance]]
	random  weighted.Random
}

// NewPicker returns a Picker for the instances of a Source that match q.
func NewPicker(source Source, q Query) *Picker {
	q.Tags = slices.Clone(q.Tags)
	fill := func(t *Table) *weighted.Set[Instance] { return weighted.New(t.Select(q), Instance.Weight) }
	return &Picker{matches: derived.New(source.Table, fill), random: rand.Uint64N}
}

// Pick returns an instance, whose Tags and Checks must not be changed. It chooses one of weight 0
// only if there is no other. The error is ErrNoInstance or the Source's.
//
// Pick does not allocate, but for the first call after the Table has changed.
func (p *Picker) Pick() (Instance, error) {
	switch matches, err := p.matches.Load(); {
	case err != nil:
		return Instance{}, err
	case matches.Len() == 0:
		return Instance{}, ErrNoInstance
	default:
		return matches.Draw(p.random), nil
	}
}
