package node

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/gossip"
	"github.com/autopilot/autopilot/delegate/joins"
	"github.com/autopilot/autopilot/internal/folder"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/operator"
)

// Options describe one server. Most programs need only the first six.
type Options struct {
	// Dir is this server's data folder, which Start makes if it is not there. It is required.
	Dir string
	// FSM is the application's state machine. It is required, and sees none of node's own entries.
	FSM raft.FSM
	// Address is the host and port at which the other servers reach this one, over TCP and UDP. It is required.
	// Raft, gossip and the requests between servers all share it. Port 0 picks a free one.
	Address string
	// Join has the Address of other servers; this one's own does no harm.
	Join []string
	// Expect starts a new cluster once so many servers with this setting have met, unless any server in sight
	// belongs to one. It is safe to leave on. With 0 this server only joins.
	Expect int
	// Secret is at least 32 random bytes, the same on every server. It encrypts and authenticates all traffic
	// between servers, and makes Handler ask for the Token for reads too.
	Secret []byte

	// ID is this server's. The default is made up and kept in Dir, so a server that loses its folder is a new one.
	ID raft.ServerID
	// Bind is where to listen, if that is not Address. It may leave out the host, for every interface.
	Bind string
	// Version, Tags, ReadReplica and LeaderPriority are this server's record: see autopilot.Server.
	Version        string
	Tags           map[string]string
	ReadReplica    bool
	LeaderPriority int
	// Config is stored by the first leader, and changed by operators from then on. The default is
	// autopilot.DefaultConfig, or the Config of your own Delegate.
	Config *autopilot.Config
	// Logger gets all logs, each with the attribute "component" unless it is node's own. The default is slog.Default.
	Logger *slog.Logger

	// Token is what callers of Handler show, as "Authorization: Bearer". The default is $AUTOPILOT_TOKEN, which the
	// command line reads too. Without a token nobody may change anything.
	Token string
	// Authorize decides in place of Token.
	Authorize operator.Authorizer
	// Hosts are further names under which Handler may be called over loopback, as by a proxy. IP addresses,
	// localhost and the host of Address always work. Any other name might be a web page's that resolves to loopback.
	Hosts []string
	// OtherSecrets are accepted too, so that Secret can be changed one server at a time.
	OtherSecrets [][]byte
	// TLS takes the place of Secret, together with GossipKeys. It needs a certificate that is valid for Address, both as a
	// server's and a client's, and RootCAs. Whoever has a certificate from those authorities counts as a server.
	TLS *tls.Config
	// GossipKeys have 16, 24 or 32 bytes each, and replace the keys that are made from the secrets. The first
	// encrypts and all are accepted. An empty one stands for no encryption.
	GossipKeys [][]byte
	// Insecure accepts traffic that is not encrypted. Whoever can reach Address can then read and change all data.
	// Without a Secret or TLS it is needed to listen beyond loopback.
	Insecure bool
	// SendPlain accepts encrypted traffic and sends none. It is the first round of turning encryption on, and needs Insecure.
	SendPlain bool

	// WithoutGossip has a server call the others in Join to be added, and be pruned for silence: see package joins.
	// To form a cluster, Join must then name all of the first servers.
	WithoutGossip bool
	// GossipAddress gives gossip a port of its own to listen on. Join then has the others' gossip addresses.
	GossipAddress string
	// Delegate lists the servers in place of gossip. If it is a raft.ServerAddressProvider, raft uses it as one.
	Delegate autopilot.Delegate
	// Cluster is the cluster's identity, for a program that has a Delegate or is WithoutGossip. The default is made up
	// by the server that bootstraps, and an empty server takes that of the first leader that calls it.
	Cluster string
	// Autopilot has further options for autopilot.New, such as a Promoter or hooks.
	Autopilot []autopilot.Option
	// ConfigStore returns the application's own store for the Config. Node then stores nothing in raft by itself.
	ConfigStore func(*raft.Raft) autopilot.ConfigStore
	// JoinStore returns the application's own store for the servers' records. WithoutGossip needs it beside a ConfigStore.
	JoinStore func(*raft.Raft) joins.Store

	// Raft replaces raft.DefaultConfig. Node sets its LocalID and, if it has none, its Logger.
	Raft *raft.Config
	// Logs and Stable replace raft.db in Dir, and Snapshots the folder beside it. Close does not close them.
	Logs      raft.LogStore
	Stable    raft.StableStore
	Snapshots raft.SnapshotStore
	// Transport makes raft's transport, and is given the settings of the one that node would make. A transport
	// that does not use their Stream has an address of its own, and must encrypt and authenticate by itself.
	Transport func(*raft.NetworkTransportConfig) (raft.Transport, error)
	// PeerAddress returns the host and port for requests to a server that has not told its own. The default is its raft address.
	// While no traffic is encrypted it may lead to the server's Handler, or to the operator API of one that has no node yet.
	PeerAddress func(autopilot.Server) string
}

// reservedTags begins the tags that node and joins add to a record. One of them has a server's Address.
const (
	reservedTags = "autopilot."
	addressTag   = reservedTags + "node"
)

func badOption(field, format string, args ...any) error {
	return fmt.Errorf("%s: %w", "Options."+field, fmt.Errorf(format, args...))
}

func (o *Options) gossips() bool { return o.Delegate == nil && !o.WithoutGossip }

// prepare checks the options, fills in the defaults, and copies what the caller might change.
func (o *Options) prepare() error {
	o.Join, o.Hosts, o.Tags = slices.Clone(o.Join), slices.Clone(o.Hosts), maps.Clone(o.Tags)
	o.Logger = cmp.Or(o.Logger, slog.Default())
	switch {
	case o.Dir == "":
		return badOption("Dir", "it is required")
	case o.FSM == nil:
		return badOption("FSM", "it is required")
	case o.Expect < 0:
		return badOption("Expect", "it must not be negative")
	case (o.Logs == nil) != (o.Stable == nil):
		return badOption("Logs", "it goes together with Stable; give both or neither")
	case o.Token != "" && o.Authorize != nil:
		return badOption("Token", "it has no effect beside Authorize")
	case slices.ContainsFunc(o.Autopilot, func(option autopilot.Option) bool { return option == nil }):
		return badOption("Autopilot", "one of them is nil")
	}
	// The autopilot checks its own options, and touches none of its parts until it runs.
	if _, err := autopilot.New(struct{ autopilot.Raft }{}, struct{ autopilot.Delegate }{}, struct{ autopilot.Monitor }{}, o.Autopilot...); err != nil {
		return badOption("Autopilot", "%w", err)
	}
	if info, err := os.Stat(o.Dir); err == nil && !info.IsDir() {
		return badOption("Dir", "%s is a file", o.Dir)
	}
	o.Token = strings.TrimSpace(cmp.Or(o.Token, os.Getenv("AUTOPILOT_TOKEN")))
	for _, check := range []func() error{o.checkAddresses, o.prepareRaft, o.checkSecurity, o.checkMembership, o.checkGossip} {
		if err := check(); err != nil {
			return err
		}
	}
	return nil
}

func checkHostPort(address string) error {
	_, port, err := net.SplitHostPort(address)
	if err != nil {
		return fmt.Errorf("%q must be a host and a port, such as 10.0.0.1:8300", address)
	}
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return fmt.Errorf("the port of %q must be a number up to 65535", address)
	}
	return nil
}

func hostOf(address string) string {
	host, _, _ := net.SplitHostPort(address) // it has been checked
	return host
}

func isEveryInterface(address string) bool {
	return hostOf(address) == "" || net.ParseIP(hostOf(address)).IsUnspecified()
}

func (o *Options) checkAddresses() error {
	if o.Address == "" {
		return badOption("Address", "it is required")
	}
	for _, a := range [][2]string{{"Address", o.Address}, {"Bind", o.Bind}, {"GossipAddress", o.GossipAddress}} {
		if err := checkHostPort(a[1]); err != nil && a[1] != "" {
			return badOption(a[0], "%w", err)
		}
	}
	if isEveryInterface(o.Address) {
		return badOption("Address", "%q is every interface; put that in Bind, and here the host at which the others reach this server", o.Address)
	}
	for _, address := range o.Join {
		if err := checkHostPort(address); err != nil {
			return badOption("Join", "the address to join: %w", err)
		}
	}
	return nil
}

func (o *Options) prepareRaft() error {
	conf := *cmp.Or(o.Raft, raft.DefaultConfig())
	if o.ID != "" && conf.LocalID != "" && o.ID != conf.LocalID {
		return badOption("Raft", "its LocalID is %q, and ID is %q", conf.LocalID, o.ID)
	}
	o.ID, o.Raft = cmp.Or(o.ID, conf.LocalID), &conf
	conf.LocalID = cmp.Or(o.ID, folder.NewID()) // for the checks, until the folder tells
	if err := raft.ValidateConfig(&conf); err != nil {
		return badOption("Raft", "%w; begin with raft.DefaultConfig", err)
	}
	if conf.ProtocolVersion < 3 {
		return badOption("Raft", "its ProtocolVersion must be 3, not %d", conf.ProtocolVersion)
	}
	switch {
	case o.Config != nil && o.ConfigStore != nil:
		return badOption("Config", "it has no effect beside a ConfigStore; have that return it at first")
	case o.Config == nil && (o.ConfigStore != nil || o.Delegate != nil):
		return nil
	case o.Config == nil:
		first := autopilot.DefaultConfig()
		first.LastContactThreshold = max(first.LastContactThreshold, conf.HeartbeatTimeout/2)
		o.Config = &first
	}
	if err := o.Config.Validate(); err != nil {
		return badOption("Config", "%w; begin with autopilot.DefaultConfig", err)
	}
	if interval := conf.HeartbeatTimeout / 5; o.Config.LastContactThreshold <= interval {
		return badOption("Config", "its LastContactThreshold must be well above %s, the time between raft's heartbeats", interval)
	}
	return nil
}

func (o *Options) checkSecurity() error {
	switch {
	case len(o.Secret) > 0 && o.TLS != nil:
		return badOption("TLS", "it takes the place of Secret; give one of them")
	case len(o.Secret) == 0 && len(o.OtherSecrets) > 0:
		return badOption("OtherSecrets", "they need a Secret")
	case o.SendPlain && !o.Insecure:
		return badOption("SendPlain", "it needs Insecure")
	case o.SendPlain && len(o.Secret) == 0 && o.TLS == nil:
		return badOption("SendPlain", "it needs a Secret or TLS")
	}
	if err := checkSecret(o.Secret); err != nil && len(o.Secret) > 0 {
		return badOption("Secret", "%w", err)
	}
	for _, secret := range o.OtherSecrets {
		if err := checkSecret(secret); err != nil {
			return badOption("OtherSecrets", "%w", err)
		}
	}
	if c := o.TLS; c != nil {
		switch {
		case len(c.Certificates) == 0 && (c.GetCertificate == nil || c.GetClientCertificate == nil):
			return badOption("TLS", "it needs Certificates, or both GetCertificate and GetClientCertificate")
		case c.RootCAs == nil:
			return badOption("TLS", "it needs RootCAs, or any public authority's certificate would count as a server's")
		case c.InsecureSkipVerify && c.VerifyConnection == nil && c.VerifyPeerCertificate == nil:
			return badOption("TLS", "with InsecureSkipVerify it must verify the other server by itself")
		case c.GetConfigForClient != nil:
			return badOption("TLS", "GetConfigForClient could turn off the check of the caller; use GetCertificate")
		}
	}
	return nil
}

func checkSecret(secret []byte) error {
	const advice = "make one with: openssl rand -base64 32"
	switch {
	case len(secret) < 32:
		return fmt.Errorf("a secret needs 32 random bytes, and this one has %d; %s", len(secret), advice)
	case bytes.Count(secret, secret[:1]) == len(secret):
		return errors.New("all bytes of the secret are the same; " + advice)
	}
	return nil
}

func (o *Options) checkMembership() error {
	const noGossip, noList = "it has no effect without gossip", "it has no effect beside a Delegate, whose list says that"
	own := o.Delegate != nil
	for _, c := range []struct {
		wrong      bool
		field, why string
	}{
		{own && o.WithoutGossip, "WithoutGossip", "a Delegate takes the place of gossip already"},
		{own && len(o.Join) > 0, "Join", noList},
		{own && o.Version != "", "Version", noList},
		{own && len(o.Tags) > 0, "Tags", noList},
		{own && o.ReadReplica, "ReadReplica", noList},
		{own && o.LeaderPriority != 0, "LeaderPriority", noList},
		{own && o.ID == "", "ID", "a Delegate needs it, to list this server"},
		{!o.gossips() && o.GossipAddress != "", "GossipAddress", noGossip},
		{!o.gossips() && len(o.GossipKeys) > 0, "GossipKeys", noGossip},
		{o.gossips() && o.Cluster != "", "Cluster", "gossip gives the cluster an identity by itself"},
		{o.JoinStore != nil && !o.WithoutGossip, "JoinStore", "it has an effect only WithoutGossip"},
		{o.WithoutGossip && (o.JoinStore == nil) != (o.ConfigStore == nil), "JoinStore", "it goes together with ConfigStore; give both or neither"},
		{o.WithoutGossip && len(o.Join) < o.Expect-1, "Join", "WithoutGossip it must name all of the first servers"},
	} {
		if c.wrong {
			return badOption(c.field, "%s", c.why)
		}
	}
	if err := metadata.CheckName(o.Cluster); err != nil && o.Cluster != "" {
		return badOption("Cluster", "%w", err)
	}
	for key := range o.Tags {
		if strings.HasPrefix(key, reservedTags) {
			return badOption("Tags", "%q begins with %q, which is reserved", key, reservedTags)
		}
	}
	return nil
}

func (o *Options) checkGossip() error {
	if !o.gossips() {
		return nil
	}
	keys := gossipKeysOf(o)
	if err := (gossip.Options{Self: autopilot.Server{ID: "any", Address: "any"}, Key: keys.first, OtherKeys: keys.others}).Validate(); err != nil {
		return badOption("GossipKeys", "%w", err)
	}
	if keys.acceptsPlain && !o.Insecure && (o.TLS != nil || len(o.Secret) > 0) {
		return badOption("GossipKeys", "gossip would be in the clear; give it a key and no empty one, or set Insecure")
	}
	address := net.JoinHostPort(hostOf(o.Address), "65535")
	if err := (gossip.Options{Self: o.record(o.Raft.LocalID, raft.ServerAddress(address), address)}).Validate(); err != nil {
		return badOption("Tags", "%w", err)
	}
	return nil
}

// record returns what this server tells the others of itself.
func (o *Options) record(id raft.ServerID, raftAddress raft.ServerAddress, address string) autopilot.Server {
	tags := map[string]string{}
	maps.Copy(tags, o.Tags)
	if o.gossips() {
		tags[addressTag] = address
	}
	return autopilot.Server{ID: id, Address: raftAddress, Version: o.Version, Tags: tags, ReadReplica: o.ReadReplica, LeaderPriority: o.LeaderPriority}
}
