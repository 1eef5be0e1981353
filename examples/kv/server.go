package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/gossip"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/route"
	"github.com/autopilot/autopilot/route/dnsserver"
)

// The tags that kv announces.
const (
	tagHTTP    = "http"
	tagZone    = "zone"
	tagExpect  = "expect"
	tagWeights = "weights"
)

type server struct {
	log       hclog.Logger
	id        raft.ServerID
	data      *data
	fsm       *fsm
	store     *configStore
	gossip    *gossip.Gossip
	raft      *raft.Raft
	pilot     *autopilot.Autopilot
	client    *http.Client
	operator  *operator.Handler
	authorize operator.Authorizer
	feed      *route.Feed
	dns       *dnsserver.Server // nil without --dns

	bootstrapping sync.Mutex
	stopping      atomic.Bool
	left          atomic.Bool
}

// run serves until ctx ends. That means a restart: leaving for good is a request of its own.
func run(ctx context.Context, f *flags, log hclog.Logger) (err error) {
	s := &server{log: log, fsm: newFSM(), client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64, IdleConnTimeout: time.Minute}}}
	s.store = &configStore{server: s}
	if err = s.store.readFile(f.Config); err != nil {
		return err
	}
	s.data, err = openData(f.Data, raft.ServerID(f.ID), log)
	if err != nil {
		return err
	}
	defer s.data.close()
	s.id = s.data.id

	peers, err := listen("--raft", f.Raft, f.Advertise)
	if err != nil {
		return err
	}
	defer peers.Close()
	clients, err := listen("--http", f.HTTP, f.Advertise)
	if err != nil {
		return err
	}
	defer clients.Close()

	if err := s.prepareGossip(f, peers, clients); err != nil {
		return err
	}
	defer s.gossip.Close()
	if err := s.startRaft(peers); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.raft.Shutdown().Error()) }()
	if err := s.startRouting(f); err != nil {
		return err
	}
	log.Info("started", "id", s.id, "raft", peers.Addr(), "gossip", s.gossip.Addr(), "http", clients.Addr())
	return s.serve(ctx, f, clients)
}

func (s *server) prepareGossip(f *flags, peers, clients net.Listener) error {
	keys, err := f.gossipKeys()
	if err != nil {
		return err
	}
	self := autopilot.Server{
		ID: s.id, Address: raft.ServerAddress(peers.Addr().String()), Version: f.Version, ReadReplica: f.ReadReplica,
		Tags: map[string]string{tagHTTP: clients.Addr().String()},
	}
	if f.Zone != "" {
		self.Tags[tagZone] = f.Zone
	}
	if f.Weights != (weights{}) {
		self.Tags[tagWeights] = f.Weights.String()
	}
	if f.BootstrapExpect > 0 {
		self.Tags[tagExpect] = fmt.Sprint(f.BootstrapExpect)
	}
	s.gossip = gossip.New(gossip.Options{
		Self: self, Bind: f.Gossip, Advertise: f.Advertise, Join: f.Join, Key: keys[0], OtherKeys: keys[1:],
		Store: s.store, Logger: s.log.Named("gossip"),
		Alone: func() bool { return s.isMember() && len(s.members()) == 1 },
	})
	return nil
}

func (s *server) startRaft(peers *listener) (err error) {
	conf := raft.DefaultConfig()
	conf.LocalID, conf.Logger = s.id, s.log.Named("raft")
	// With gossip as its address provider, raft elects a leader even if every server has moved.
	mon := monitor.Wrap(raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream: peers, ServerAddressProvider: s.gossip, MaxPool: 3, Timeout: 10 * time.Second, Logger: conf.Logger,
	}))
	logs, err := mon.WatchDisk(s.data.cache, s.data.bolt)
	if err != nil {
		return err
	}
	if err := s.data.recoverCluster(conf, mon); err != nil {
		return err
	}
	if err := s.gossip.Start(mon); err != nil {
		return err
	}
	s.raft, err = raft.NewRaft(conf, s.fsm, logs, s.data.bolt, s.data.snapshots, mon.Transport())
	if err != nil {
		return fmt.Errorf("starting raft: %w", err)
	}
	s.pilot, err = autopilot.New(s.raft, s.gossip, mon, autopilot.WithLogger(s.log.Named("autopilot")))
	if err != nil {
		return err
	}
	// Anybody may look. Without a token, nobody may steer.
	s.authorize = operator.TokenForChanges(strings.TrimSpace(os.Getenv("AUTOPILOT_TOKEN")))
	s.operator, err = operator.NewHandler(s.pilot, operator.Options{
		ID: s.id, Store: s.store, URL: s.urlOf, Authorize: s.authorize,
		History: operator.HistoryFile(filepath.Join(s.data.dir, "history.jsonl")),
	})
	return err
}

func (s *server) serve(ctx context.Context, f *flags, clients net.Listener) error {
	// The autopilot outlives ctx, as it has leadership to hand over.
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	var work sync.WaitGroup
	defer work.Wait()
	defer end()
	failed := make(chan error, 3)
	work.Go(func() { failed <- s.pilot.Run(life) })
	work.Go(func() { s.store.storeFirst(life); s.store.warnOfFile(life) })
	work.Go(func() { s.operator.Run(life) })
	work.Go(func() { s.feed.Run(life) })
	if s.dns != nil {
		work.Go(func() { failed <- s.dns.Run(life) })
	}
	work.Go(func() { s.bootstrap(life, f) })
	work.Go(func() { s.shunLeadership(life) })

	web := &http.Server{
		Handler: s.routes(ctx), ErrorLog: s.log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
		ReadHeaderTimeout: 5 * time.Second, ReadTimeout: 30 * time.Second, WriteTimeout: 60 * time.Second,
		IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
	}
	defer web.Close()
	go func() { failed <- web.Serve(clients) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}

	s.log.Info("stopping")
	s.stopping.Store(true)
	handOver, cancel := context.WithTimeout(life, 5*time.Second)
	defer cancel()
	if err := s.pilot.HandOver(handOver); err != nil {
		s.log.Warn("stopping as the leader", "error", err)
	}
	drain, cancel := context.WithTimeout(life, 5*time.Second)
	defer cancel()
	if err := web.Shutdown(drain); err != nil {
		s.log.Warn("cutting off requests", "error", err)
	}
	return nil
}

func (s *server) members() []raft.Server { return s.raft.GetConfiguration().Configuration().Servers }

func (s *server) isMember() bool {
	return slices.ContainsFunc(s.members(), func(m raft.Server) bool { return m.ID == s.id })
}

// urlOf returns where a server takes HTTP requests.
func (s *server) urlOf(id raft.ServerID) (string, error) {
	if peer, known := s.gossip.Server(id); known && peer.Tags[tagHTTP] != "" {
		return "http://" + peer.Tags[tagHTTP], nil
	}
	return "", fmt.Errorf("gossip has no HTTP address for %q", id)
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
