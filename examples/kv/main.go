// Kv is a small replicated key-value server on package node, written as one would for production. It keeps the
// autopilot's Config in its own FSM, and sends clients to healthy servers by DNS. The README says how to run it.
package main

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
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
	HTTPS     string   `and:"https" placeholder:"ADDR" help:"Where to listen for clients over TLS too."`
	Cert      string   `and:"https" placeholder:"FILE" help:"The certificate for --https, followed by any others of its chain."`
	Key       string   `and:"https" placeholder:"FILE" help:"The certificate's key."`
	Advertise string   `placeholder:"HOST" help:"The IP address or host name at which the others reach this server."`
	Join      []string `placeholder:"ADDR" help:"The gossip address of another server. Repeatable; resolved again and retried."`
	GossipKey string   `env:"KV_GOSSIP_KEY" placeholder:"BASE64" help:"16, 24 or 32 bytes that encrypt the gossip. Further keys, after commas, are accepted too."`

	Secret    string   `env:"KV_SECRET" placeholder:"BASE64" help:"32 random bytes that encrypt all traffic between servers. Keys and reads then need the token. Further secrets, after commas, are accepted too. Prefer the variable: ps shows a flag."`
	Insecure  bool     `help:"Accept traffic that is not encrypted. Without a secret it is needed to listen beyond loopback."`
	SendPlain bool     `help:"Accept encrypted traffic and send none: the first round of turning encryption on."`
	Host      []string `placeholder:"NAME" help:"A further name under which clients may call over loopback, as through a proxy. Repeatable."`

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

// keysIn decodes a list of keys or secrets.
func keysIn(list, what string) (keys [][]byte, err error) {
	if strings.TrimSpace(list) == "" {
		return nil, nil
	}
	for text := range strings.SplitSeq(list, ",") {
		key, err := base64.StdEncoding.DecodeString(strings.TrimSpace(text))
		if err != nil {
			return nil, fmt.Errorf("the %s is not base64: %w", what, err)
		}
		keys = append(keys, key)
	}
	return keys, nil
}

// An hclogHandler keeps the format that kv's log has always had.
type hclogHandler struct{ hclog.Logger }

func (hclogHandler) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelInfo }
func (h hclogHandler) WithAttrs([]slog.Attr) slog.Handler             { return h } // node uses neither
func (h hclogHandler) WithGroup(string) slog.Handler                  { return h }

func (h hclogHandler) Handle(_ context.Context, r slog.Record) error {
	var args []any
	for a := range r.Attrs {
		if a.Key == "component" {
			h.Logger = h.Named(a.Value.String())
		} else {
			args = append(args, a.Key, a.Value.Any())
		}
	}
	h.Log(hclog.Info+hclog.Level(r.Level/slog.LevelWarn), r.Message, args...)
	return nil
}

func main() {
	var f flags
	command := kong.Parse(&f, kong.Name("kv"), kong.Description("A replicated key-value server with an autopilot."))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	command.FatalIfErrorf(run(ctx, &f, hclog.New(&hclog.LoggerOptions{Name: "kv"})))
}
