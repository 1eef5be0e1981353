// Package program lets a test cluster run outside a test.
package program

import (
	"fmt"
	"os"
	"slices"
)

// TB is a cluster.TB that ends the process on failure.
type TB struct{ cleanups []func() }

// Helper does nothing.
func (*TB) Helper() {}

// Cleanup has Close call f.
func (t *TB) Cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

// Fatalf prints a line and exits with status 1.
func (*TB) Fatalf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format+"\n", args...)
	os.Exit(1)
}

// Close runs the cleanups, the last first.
func (t *TB) Close() {
	for _, cleanup := range slices.Backward(t.cleanups) {
		cleanup()
	}
	t.cleanups = nil
}
