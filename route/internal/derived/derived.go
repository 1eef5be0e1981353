// Package derived keeps an index of a table, and builds it again when the table is replaced.
package derived

import (
	"errors"
	"sync"
	"sync/atomic"
)

// errNoTable is for a source that breaks its contract. A panic would end a DNS server's process.
var errNoTable = errors.New("the Source returned neither a Table nor an error")

// A Value is safe for concurrent use.
type Value[Table, Index any] struct {
	source func() (*Table, error)
	build  func(*Table) Index

	building sync.Mutex
	last     atomic.Pointer[built[Table, Index]]
}

type built[Table, Index any] struct {
	from  *Table
	index Index
}

// New returns a Value that builds its index from what source returns.
func New[Table, Index any](source func() (*Table, error), build func(*Table) Index) *Value[Table, Index] {
	return &Value[Table, Index]{source: source, build: build}
}

// Load returns the index of the current table. It takes no lock unless the table is new.
func (v *Value[Table, Index]) Load() (none Index, err error) {
	t, err := v.source()
	if err != nil {
		return none, err
	}
	if t == nil {
		return none, errNoTable
	}
	last := v.last.Load()
	if last == nil || last.from != t {
		last = v.rebuild(t)
	}
	return last.index, nil
}

// rebuild builds once for all the callers that find a new table at the same time.
func (v *Value[Table, Index]) rebuild(t *Table) *built[Table, Index] {
	v.building.Lock()
	defer v.building.Unlock()
	if last := v.last.Load(); last == nil || last.from != t {
		v.last.Store(&built[Table, Index]{t, v.build(t)})
	}
	return v.last.Load()
}
