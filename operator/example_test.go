package operator_test

import (
	"context"
	"fmt"
	"net/http/httptest"

	"github.com/autopilot/autopilot/internal/testkit/program"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func Example() {
	t := new(program.TB) // a test cluster stands in for the application
	defer t.Close()
	c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a")})
	c.State()
	pilot, store := c.Leader().Autopilot, c.List // the ConfigStore that the Delegate reads

	handler, err := operator.NewHandler(pilot, operator.Options{Store: store, Authorize: operator.TokenForChanges("s3cret")})
	if err != nil {
		panic(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go handler.Run(ctx)
	server := httptest.NewServer(handler)
	defer server.Close()

	verdict, err := operator.Client{URL: server.URL}.SafeToStop(ctx, "a")
	fmt.Println(verdict.Safe, err)
	fmt.Println(operator.Client{URL: server.URL}.Pause(ctx))
	fmt.Println(operator.Client{URL: server.URL, Token: "s3cret"}.Pause(ctx))
	// Output:
	// false <nil>
	// permission denied: the token is missing or wrong, or this server allows no changes
	// <nil>
}
