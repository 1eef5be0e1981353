package cluster_test

import (
	"fmt"
	"log"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// program stands in for the *testing.T that an example does not have.
type program struct {
	*log.Logger
	cleanup func()
}

func (*program) Helper()            {}
func (p *program) Cleanup(f func()) { p.cleanup = f }

// In a test, wrap this in synctest.Test and keep the default times: they then cost nothing.
func Example() {
	t := &program{Logger: log.Default()}
	c := cluster.Start(t, cluster.Options{Config: func(c *autopilot.Config) { c.ServerStabilizationTime = 0 }})
	defer t.cleanup()

	c.Add(autopilot.Server{ID: "d"})
	c.WaitForVoters(time.Minute, "a", "b", "c", "d")
	fmt.Println(c.Trace())
	// Output: [add d promote d]
}
