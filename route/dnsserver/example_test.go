package dnsserver_test

import (
	"context"
	"fmt"
	"log"
	"net"

	"github.com/autopilot/autopilot/route"
	"github.com/autopilot/autopilot/route/dnsserver"
)

func Example() {
	// On a server with an autopilot, the Source would be a route.Feed.
	source, err := route.NewTable([]route.Instance{
		{Service: "db", Node: "a", Address: "10.0.0.1", Port: 5432, Weights: route.Weights{Passing: 100, Warning: 7}},
		{Service: "db", Node: "b", Address: "10.0.0.2", Port: 5432, Checks: []route.Check{{Name: "ping", Status: route.Critical}}},
	}, route.Defaults{})
	if err != nil {
		log.Fatal(err)
	}
	server, err := dnsserver.Listen("127.0.0.1:0", source, dnsserver.Options{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	go func() {
		if err := server.Run(ctx); err != nil {
			log.Print(err)
		}
	}()

	resolver := net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, server.Addr())
	}}
	_, records, err := resolver.LookupSRV(ctx, "", "", "db.service.autopilot.")
	if err != nil {
		log.Print(err)
	}
	for _, r := range records {
		addresses, _ := resolver.LookupHost(ctx, r.Target)
		fmt.Println(r.Target, addresses, "port", r.Port, "weight", r.Weight)
	}
	// Output: a.node.autopilot. [10.0.0.1] port 5432 weight 100
}
