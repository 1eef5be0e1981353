package main

import (
	"context"
	"fmt"
	"net"
	"strconv"

	"github.com/hashicorp/go-hclog"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/node"
	"github.com/autopilot/autopilot/route"
	"github.com/autopilot/autopilot/route/dnsserver"
)

// weights is the value of --weights.
type weights struct{ route.Weights }

func (w *weights) UnmarshalText(text []byte) (err error) {
	w.Weights, err = route.ParseWeights(string(text))
	return err
}

// startRouting sends clients to healthy servers, until ctx ends. A failure after the start goes to failed.
func startRouting(ctx context.Context, f *flags, n *node.Node, log hclog.Logger, failed chan<- error) (*route.Feed, error) {
	feed, err := route.NewFeed(n, route.FeedOptions{Service: "kv", Describe: describe, Logger: log.Named("route")})
	if err != nil {
		return nil, err
	}
	go feed.Run(ctx)
	if f.DNS != "" {
		dns, err := dnsserver.Listen(f.DNS, feed, dnsserver.Options{OnlyPassing: f.DNSOnlyPassing})
		if err != nil {
			return nil, fmt.Errorf("--dns: %w", err)
		}
		log.Info("answering DNS", "address", dns.Addr())
		go func() { failed <- dns.Run(ctx) }()
	}
	return feed, nil
}

// describe sends clients to a server's HTTP address, by the weights that it announces.
func describe(srv autopilot.ServerState, in *route.Instance) error {
	host, port, err := net.SplitHostPort(srv.Tags[tagHTTP])
	if err == nil {
		in.Address = host
		in.Port, err = strconv.Atoi(port)
	}
	if err != nil {
		return fmt.Errorf("its HTTP address is not known: %w", err)
	}
	if text, announced := srv.Tags[tagWeights]; announced {
		in.Weights, err = route.ParseWeights(text)
	}
	return err
}
