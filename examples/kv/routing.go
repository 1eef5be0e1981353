package main

import (
	"fmt"
	"net"
	"strconv"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/route"
	"github.com/autopilot/autopilot/route/dnsserver"
)

// weights is the value of --weights.
type weights struct{ route.Weights }

func (w *weights) UnmarshalText(text []byte) (err error) {
	w.Weights, err = route.ParseWeights(string(text))
	return err
}

// startRouting prepares what sends clients to healthy servers. It all runs in serve.
func (s *server) startRouting(f *flags) (err error) {
	s.feed, err = route.NewFeed(s.operator, route.FeedOptions{Service: "kv", Describe: describe, Logger: s.log.Named("route")})
	if err != nil || f.DNS == "" {
		return err
	}
	s.dns, err = dnsserver.Listen(f.DNS, s.feed, dnsserver.Options{OnlyPassing: f.DNSOnlyPassing})
	if err != nil {
		return fmt.Errorf("--dns: %w", err)
	}
	s.log.Info("answering DNS", "address", s.dns.Addr())
	return nil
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
