package route

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// ErrOutdated means that a Source has no Table that is recent enough to send clients by, or none yet.
var ErrOutdated = errors.New("no current instances are known")

// A Source gives the current instances.
type Source interface {
	// Table is called for every pick and every query, from many goroutines, so it must not wait. It
	// returns the same Table until something changes, and an error if it has none.
	Table() (*Table, error)
}

// A Table is a set of instances at one moment. It never changes, and is safe for concurrent use.
type Table struct {
	instances []Instance
}

// NewTable checks the instances, and copies them with the weights that are in force. The error
// names every instance that is refused.
func NewTable(instances []Instance, d Defaults) (*Table, error) {
	d, err := d.normalized()
	if err != nil {
		return nil, err
	}
	t, refused := buildTable(instances, d)
	if len(refused) > 0 {
		return nil, errors.Join(refused...)
	}
	return t, nil
}

// buildTable makes a Table of the instances that are valid. The Defaults must be normalized.
func buildTable(instances []Instance, d Defaults) (t *Table, refused []error) {
	t = &Table{make([]Instance, 0, len(instances))}
	for _, in := range slices.SortedStableFunc(slices.Values(instances), compareInstances) {
		err := in.validate()
		if n := len(t.instances); err == nil && n > 0 && compareInstances(t.instances[n-1], in) == 0 {
			err = fmt.Errorf("%s is listed twice", in.name())
		}
		if err != nil {
			refused = append(refused, err)
			continue
		}
		in.Weights = d.of(in)
		t.instances = append(t.instances, in.clone())
	}
	return t, refused
}

// Table makes t a Source. A nil Table gives ErrOutdated, so that a Source that keeps an
// atomic.Pointer[Table] need only return Load().Table().
func (t *Table) Table() (*Table, error) {
	if t == nil {
		return nil, ErrOutdated
	}
	return t, nil
}

// All returns a copy of every instance, whatever its status, sorted by service, node, address and port.
func (t *Table) All() []Instance { return t.where(func(Instance) bool { return true }) }

// Select returns a copy of the instances that match q, in the order of All.
func (t *Table) Select(q Query) []Instance { return t.where(q.Matches) }

func (t *Table) where(wanted func(Instance) bool) (found []Instance) {
	for _, in := range t.instances {
		if wanted(in) {
			found = append(found, in.clone())
		}
	}
	return found
}

// A Query says which instances a client wants.
type Query struct {
	// Service is any if it is empty.
	Service string
	// Tags are all required.
	Tags []string
	// OnlyPassing leaves out those that are warning, or whose status is not understood.
	OnlyPassing bool
}

// Matches reports whether an instance is wanted and may get traffic. One that is critical or in
// maintenance never matches.
func (q Query) Matches(in Instance) bool {
	if !q.matchesServiceAndTags(in) {
		return false
	}
	s := in.Status()
	return s == Passing || !q.OnlyPassing && s != Critical && s != Maintenance
}

// matchesServiceAndTags reports whether an instance has the service and the tags.
func (q Query) matchesServiceAndTags(in Instance) bool {
	for _, want := range q.Tags {
		if !slices.ContainsFunc(in.Tags, func(tag string) bool { return strings.EqualFold(tag, want) }) {
			return false
		}
	}
	return q.Service == "" || strings.EqualFold(q.Service, in.Service)
}
