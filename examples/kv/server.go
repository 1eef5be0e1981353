package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/node"
	"github.com/autopilot/autopilot/route"
)

// The tags that kv announces.
const (
	tagHTTP    = "http"
	tagZone    = "zone"
	tagWeights = "weights"
)

// run serves until ctx ends. That means a restart: leaving for good is a request of its own.
func run(ctx context.Context, f *flags, log hclog.Logger) error {
	store := &configStore{fsm: newFSM()}
	if err := store.readFile(f.Config); err != nil {
		return err
	}
	clients, err := net.Listen("tcp", f.HTTP)
	if err != nil {
		return fmt.Errorf("--http: %w", err)
	}
	defer clients.Close()
	o, err := f.nodeOptions(clients.Addr().(*net.TCPAddr))
	if err != nil {
		return err
	}
	o.FSM, o.Logger = store.fsm, slog.New(hclogHandler{log})
	o.ConfigStore = func(r *raft.Raft) autopilot.ConfigStore { store.raft = r; return store }
	n, err := node.Start(ctx, o)
	if err != nil {
		return err
	}

	life, end := context.WithCancel(context.WithoutCancel(ctx)) // clients are served while leadership is handed over
	defer end()
	go func() { store.storeFirst(life, log); store.warnOfFile(life, n, log) }()
	failed := make(chan error, 3)
	feed, err := startRouting(life, f, n, log, failed)
	if err != nil {
		return errors.Join(err, n.Close(life))
	}
	web := &http.Server{
		Addr: f.HTTPS, Handler: routes(n, store.fsm, feed), ErrorLog: log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
		ReadHeaderTimeout: 5 * time.Second, ReadTimeout: 30 * time.Second, WriteTimeout: 60 * time.Second,
		IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
	}
	web.Protocols = new(http.Protocols)
	web.Protocols.SetHTTP1(true) // alone, as two listeners would race to set up HTTP/2
	go func() { failed <- web.Serve(clients) }()
	if f.HTTPS != "" {
		go func() { failed <- web.ListenAndServeTLS(f.Cert, f.Key) }()
	}
	log.Info("started", "id", n.ID(), "raft", n.Address(), "gossip", n.GossipAddress(), "http", o.Tags[tagHTTP])

	select {
	case err = <-failed:
	case <-n.Done():
	case <-ctx.Done():
	}
	log.Info("stopping")
	err = errors.Join(err, n.Close(life))
	drain, cancel := context.WithTimeout(life, time.Second) // for the last answers
	defer cancel()
	_ = web.Shutdown(drain) // the process ends the rest
	return err
}

func (f *flags) nodeOptions(clients *net.TCPAddr) (o node.Options, err error) {
	o = node.Options{
		Dir: f.Data, ID: raft.ServerID(f.ID), Address: f.Raft, GossipAddress: f.Gossip, Join: f.Join, Expect: f.BootstrapExpect,
		Version: f.Version, ReadReplica: f.ReadReplica, Insecure: f.Insecure, SendPlain: f.SendPlain, Hosts: f.Host,
		Tags:        map[string]string{tagHTTP: net.JoinHostPort(cmp.Or(f.Advertise, clients.IP.String()), fmt.Sprint(clients.Port))},
		PeerAddress: func(s autopilot.Server) string { return s.Tags[tagHTTP] }, // of a server of the last release
	}
	if f.Zone != "" {
		o.Tags[tagZone] = f.Zone
	}
	if f.Weights != (weights{}) {
		o.Tags[tagWeights] = f.Weights.String()
	}
	secrets, secretErr := keysIn(f.Secret, "secret")
	if len(secrets) > 0 {
		o.Secret, o.OtherSecrets = secrets[0], secrets[1:]
	}
	o.GossipKeys, err = keysIn(f.GossipKey, "gossip key")
	for _, a := range [][2]string{{"--raft", f.Raft}, {"--gossip", f.Gossip}, {"--http", f.HTTP}} {
		switch bind, err := net.ResolveTCPAddr("tcp", a[1]); {
		case err != nil:
			return o, fmt.Errorf("%s: %w", a[0], err)
		case f.Advertise == "" && (bind.IP == nil || bind.IP.IsUnspecified()):
			return o, fmt.Errorf("%s %s is every interface, so --advertise is needed", a[0], a[1])
		case !bind.IP.IsLoopback() && f.Secret == "" && !f.Insecure:
			return o, fmt.Errorf("whoever reaches %s %s could read and change all data; set $KV_SECRET, or else --insecure", a[0], a[1])
		case f.Secret == "" && f.HTTPS != "" && !f.Insecure:
			return o, errors.New("--https hides nothing while keys need no token; set $KV_SECRET, or else --insecure")
		case a[0] == "--raft" && f.Advertise != "":
			o.Bind, o.Address = f.Raft, net.JoinHostPort(f.Advertise, fmt.Sprint(bind.Port))
		case a[0] == "--raft":
			o.Address = bind.String()
		}
	}
	return o, cmp.Or(secretErr, err)
}

func routes(n *node.Node, values *fsm, feed *route.Feed) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", n.Handler())
	mux.Handle("/instances/", n.Protect(http.StripPrefix("/instances", route.NewHandler(feed))))
	keys := n.Protect(keyHandler(n, values))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, keyPrefix) { // past the mux, which would redirect a key with // or .. in it to another
			keys.ServeHTTP(w, r)
		} else {
			mux.ServeHTTP(w, r)
		}
	})
}

// sleep reports whether it slept the whole time, or ctx ended first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
