package route

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Weights are an instance's share of the traffic, relative to the others. The zero value means
// that none are set, and leaves them to the Defaults.
type Weights struct {
	// Passing is from 1 to 65535.
	Passing int `json:"passing"`
	// Warning is from 0 to 65535. With 0, a warning instance is chosen only when no other is left.
	Warning int `json:"warning"`
}

// ParseWeights reads weights as PASSING/WARNING, such as "100/7".
func ParseWeights(text string) (Weights, error) {
	first, second, _ := strings.Cut(text, "/")
	passing, badFirst := strconv.Atoi(strings.TrimSpace(first))
	warning, badSecond := strconv.Atoi(strings.TrimSpace(second))
	if badFirst != nil || badSecond != nil {
		return Weights{}, fmt.Errorf("weights are PASSING/WARNING, two whole numbers up to 65535 as in 100/7, not %q", text)
	}
	w := Weights{passing, warning}
	if err := w.inRange(); err != nil {
		return Weights{}, err
	}
	return w, nil
}

// String returns the weights as ParseWeights reads them.
func (w Weights) String() string { return fmt.Sprintf("%d/%d", w.Passing, w.Warning) }

// validate accepts weights that are in range, or not set.
func (w Weights) validate() error {
	if w == (Weights{}) {
		return nil
	}
	return w.inRange()
}

func (w Weights) inRange() error {
	switch {
	case w.Passing < 1 || w.Passing > math.MaxUint16:
		return fmt.Errorf("the passing weight must be from 1 to 65535, not %d", w.Passing)
	case w.Warning < 0 || w.Warning > math.MaxUint16:
		return fmt.Errorf("the warning weight must be from 0 to 65535, not %d", w.Warning)
	}
	return nil
}

// Defaults are the weights of instances that have none: their node's, else the cluster's, else 1/1.
//
// To bring weights in one node at a time, first set Cluster to a middling value such as 100/1.
// Beside nodes that weigh 1, the first to get 100 would take nearly all the traffic.
type Defaults struct {
	Cluster Weights
	// Nodes is by the node's name, in any letter case.
	Nodes map[string]Weights
}

// normalized checks d, and returns a copy with the nodes' names in lower case.
func (d Defaults) normalized() (Defaults, error) {
	if err := d.Cluster.validate(); err != nil {
		return d, fmt.Errorf("the cluster's default: %w", err)
	}
	nodes := make(map[string]Weights, len(d.Nodes))
	for _, node := range slices.Sorted(maps.Keys(d.Nodes)) {
		w, key := d.Nodes[node], strings.ToLower(node)
		if err := w.validate(); err != nil {
			return d, fmt.Errorf("the default of node %q: %w", node, err)
		}
		if other, twice := nodes[key]; twice && other != w {
			return d, fmt.Errorf("node %q has two defaults, %s and %s, under names that differ only in letter case", node, other, w)
		}
		nodes[key] = w
	}
	return Defaults{d.Cluster, nodes}, nil
}

// of returns the weights in force for an instance. The Defaults must be normalized.
func (d Defaults) of(in Instance) Weights {
	return cmp.Or(in.Weights, d.Nodes[strings.ToLower(in.Node)], d.Cluster, Weights{1, 1})
}
