package safety_test

import (
	"flag"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/safety"
	"github.com/autopilot/autopilot/internal/testkit/racy"
)

var servers = flag.Int("servers", quick(), "enumerate every cluster of up to this many servers")

// quick is smaller under the race detector, which slows this pure code tenfold. CI also runs without it.
func quick() int {
	if racy.Detector {
		return 3
	}
	return 4
}

func TestEveryCluster(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(2000)) // the heap is tiny, and all garbage
	for _, family := range safety.Families(*servers) {
		t.Run(family.Name, func(t *testing.T) {
			var (
				workers sync.WaitGroup
				checked atomic.Int64
			)
			n := runtime.GOMAXPROCS(0)
			for offset := range n {
				workers.Go(func() {
					for c := range family.Cases(offset, n) {
						if err := c.Check(); err != nil {
							t.Error(err)
							return
						}
						checked.Add(1)
					}
				})
			}
			workers.Wait()
			assert.Positive(t, checked.Load())
			t.Logf("%d clusters of up to %d servers", checked.Load(), family.Largest)
		})
	}
}
