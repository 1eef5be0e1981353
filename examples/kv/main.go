// Kv is a small replicated key-value server, written as one would for production: raft over TCP
// with its log in bbolt, membership by gossip, and an autopilot whose Config is replicated.
// docs/kv.md says how to run it.
package main

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/alecthomas/kong"
	"github.com/hashicorp/go-hclog"
)

type flags struct {
	Data string `required:"" placeholder:"DIR" help:"The folder for this server's state."`
	ID   string `help:"This server's ID. The default is generated and kept in the data folder, so a wiped node is a new server."`

	Raft      string   `default:"127.0.0.1:8300" placeholder:"ADDR" help:"Where to listen for raft (${default})."`
	Gossip    string   `default:"127.0.0.1:8301" placeholder:"ADDR" help:"Where to listen for gossip (${default})."`
	HTTP      string   `default:"127.0.0.1:8500" placeholder:"ADDR" help:"Where to listen for clients (${default})."`
	Advertise string   `placeholder:"HOST" help:"The IP address or host name at which the others reach this server."`
	Join      []string `placeholder:"ADDR" help:"The gossip address of another server. Repeatable; resolved again and retried."`
	GossipKey string   `env:"KV_GOSSIP_KEY" placeholder:"BASE64" help:"16, 24 or 32 bytes that encrypt the gossip. Further keys, after commas, are accepted too."`

	Bootstrap       bool `xor:"bootstrap" help:"Start a new cluster with this server, unless it or a peer has state."`
	BootstrapExpect int  `xor:"bootstrap" placeholder:"N" help:"Start a new cluster once N servers with this flag have met, unless one has state."`

	Zone        string `help:"This server's redundancy zone, announced as the tag zone."`
	Version     string `help:"The version to announce, for upgrade migration."`
	ReadReplica bool   `help:"Never vote."`
	Config      string `placeholder:"FILE" help:"The autopilot's first Config, with the keys of a cluster file's config."`

	DNS            string  `placeholder:"ADDR" help:"Where to answer DNS queries for kv.service.autopilot, over UDP and TCP."`
	DNSOnlyPassing bool    `help:"Leave servers that are warning out of DNS answers."`
	Weights        weights `placeholder:"PASSING/WARNING" help:"This server's share of the clients, such as 100/7 (1/1)."`
}

func (f *flags) Validate() error {
	if a, err := netip.ParseAddrPort(f.Advertise + ":0"); err == nil {
		f.Advertise = a.Addr().String() // without the brackets that an IPv6 address may have
	}
	switch {
	case f.BootstrapExpect < 0:
		return errors.New("--bootstrap-expect must not be negative")
	case f.ReadReplica && f.Bootstrap:
		return errors.New("a read replica never votes, so it cannot --bootstrap")
	case net.ParseIP(f.Advertise) == nil && strings.ContainsAny(f.Advertise, ":[]"):
		return fmt.Errorf("--advertise takes a host without a port, not %q", f.Advertise)
	case f.DNSOnlyPassing && f.DNS == "":
		return errors.New("--dns-only-passing needs --dns")
	case f.Bootstrap:
		f.BootstrapExpect = 1
	}
	return nil
}

// gossipKeys returns at least one, which may be empty.
func (f *flags) gossipKeys() (keys [][]byte, err error) {
	for text := range strings.SplitSeq(f.GossipKey, ",") {
		key, err := base64.StdEncoding.DecodeString(strings.TrimSpace(text))
		if err != nil {
			return nil, fmt.Errorf("the gossip key is not base64: %w", err)
		}
		keys = append(keys, key)
	}
	return keys, nil
}

func main() {
	var f flags
	command := kong.Parse(&f, kong.Name("kv"), kong.Description("A replicated key-value server with an autopilot."))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	command.FatalIfErrorf(run(ctx, &f, hclog.New(&hclog.LoggerOptions{Name: "kv"})))
}
