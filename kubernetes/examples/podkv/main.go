// Podkv is the least key-value server on the package pods: no gossip, and its Config in a ConfigMap.
// Only its leader serves keys. The folder is a kustomization that runs it in kv's place.
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/kubernetes/pods"
	"github.com/autopilot/autopilot/monitor"
	"github.com/autopilot/autopilot/operator"
)

const (
	raftPort = 8300
	httpPort = "8500"
)

type flags struct {
	Namespace   string `required:"" help:"The namespace of the StatefulSet."`
	StatefulSet string `required:"" name:"statefulset" help:"The StatefulSet. The Config is in the ConfigMap of that name with -config."`
	Pod         string `required:"" help:"This pod's name."`
	IP          podIP  `required:"" help:"This pod's IP."`
	Data        string `required:"" placeholder:"DIR" help:"Where the volume is mounted."`
	Kubeconfig  string `placeholder:"FILE" help:"How to reach the API server. The default is the pod's service account."`
}

// A podIP is an IP address. One of IPv6 may be written in brackets.
type podIP struct{ net.IP }

func (p *podIP) UnmarshalText(text []byte) error {
	host := string(text)
	if a, err := netip.ParseAddrPort(host + ":0"); err == nil {
		host = a.Addr().String()
	}
	p.IP = net.ParseIP(host)
	if p.IP == nil {
		return fmt.Errorf("it must be an IP address without a port, not %q", text)
	}
	return nil
}

func (f *flags) api() (*rest.Config, error) {
	if f.Kubeconfig != "" {
		return clientcmd.BuildConfigFromFlags("", f.Kubeconfig)
	}
	return rest.InClusterConfig()
}

type server struct {
	log     hclog.Logger
	id      raft.ServerID
	members *pods.Delegate
	monitor *monitor.Monitor
	raft    *raft.Raft
	values  values
}

func run(ctx context.Context, f *flags, log hclog.Logger) error {
	api, err := f.api()
	if err != nil {
		return err
	}
	first := autopilot.DefaultConfig()
	first.ZoneTag = pods.ZoneTag
	store, err := pods.ConfigMapStore(api, f.Namespace, f.StatefulSet+"-config", first)
	if err != nil {
		return err
	}
	s := &server{log: log, values: values{}}
	s.members, err = pods.New(pods.Options{API: api, Namespace: f.Namespace, StatefulSet: f.StatefulSet, Port: raftPort, Store: store, Logger: log})
	if err != nil {
		return err
	}
	life, end := context.WithCancel(context.WithoutCancel(ctx)) // there is leadership to hand over after ctx
	defer end()
	go s.members.Run(life)

	if err := s.startRaft(ctx, f); err != nil {
		return err
	}
	pilot, err := autopilot.New(s.raft, s.members, s.monitor, autopilot.WithLogger(log))
	if err != nil {
		return err
	}
	handler, err := operator.NewHandler(pilot, operator.Options{
		ID: s.id, Store: store, URL: s.urlOf, Authorize: operator.TokenForChanges(strings.TrimSpace(os.Getenv("AUTOPILOT_TOKEN"))),
	})
	if err != nil {
		return err
	}
	web := &http.Server{Addr: net.JoinHostPort(f.IP.String(), httpPort), Handler: s.routes(handler), ReadTimeout: 30 * time.Second}
	failed := make(chan error, 2)
	go func() { failed <- web.ListenAndServe() }()
	go func() { failed <- pilot.Run(life) }()
	go handler.Run(life)
	go s.bootstrap(life)
	log.Info("started", "id", s.id)

	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	handOver, cancel := context.WithTimeout(life, 5*time.Second)
	defer cancel()
	return errors.Join(pilot.HandOver(handOver), s.raft.Shutdown().Error())
}

func (s *server) startRaft(ctx context.Context, f *flags) error {
	bolt, err := raftboltdb.NewBoltStore(filepath.Join(f.Data, "raft.db"))
	if err != nil {
		return err
	}
	snapshots, err := raft.NewFileSnapshotStoreWithLogger(f.Data, 2, s.log)
	if err != nil {
		return err
	}
	s.id, err = s.members.ID(ctx, f.Pod, bolt)
	if err != nil {
		return err
	}
	transport, err := raft.NewTCPTransportWithConfig(net.JoinHostPort(f.IP.String(), fmt.Sprint(raftPort)), nil,
		&raft.NetworkTransportConfig{ServerAddressProvider: s.members, MaxPool: 3, Timeout: 10 * time.Second, Logger: s.log})
	if err != nil {
		return err
	}
	s.monitor = monitor.Wrap(transport)
	logs, err := s.monitor.WatchDisk(bolt, bolt)
	if err != nil {
		return err
	}
	if err := s.monitor.SetIdentity(f.Namespace + "." + f.StatefulSet); err != nil { // pods' IPs pass from one cluster to another
		return err
	}
	conf := raft.DefaultConfig()
	conf.LocalID, conf.Logger = s.id, s.log.Named("raft")
	s.raft, err = raft.NewRaft(conf, &s.values, logs, bolt, snapshots, s.monitor.Transport())
	return err
}

func (s *server) urlOf(id raft.ServerID) (string, error) {
	address, err := s.members.ServerAddr(id)
	host, _, _ := net.SplitHostPort(string(address))
	return "http://" + net.JoinHostPort(host, httpPort), err
}

// bootstrap has the first server start the cluster, once every listed server says that it is in none.
// Without asking, a first pod with a new volume would start a second cluster.
func (s *server) bootstrap(ctx context.Context) {
	const firstVoters = 3
	inNoCluster := func(id raft.ServerID) bool {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		url, err := s.urlOf(id)
		if err != nil {
			return false
		}
		status, err := operator.Client{URL: url}.Status(ctx)
		return err == nil && status.ID == id && len(status.Members) == 0
	}
	for ; ctx.Err() == nil && s.raft.LastIndex() == 0; time.Sleep(time.Second) {
		listed, err := s.members.KnownServers(ctx)
		if err != nil || len(listed) < firstVoters || listed[0].ID != s.id {
			continue
		}
		var empty []raft.Server
		for _, srv := range listed {
			if srv.Status == autopilot.StatusAlive && inNoCluster(srv.ID) {
				empty = append(empty, raft.Server{ID: srv.ID, Address: srv.Address})
			}
		}
		if len(empty) == len(listed) {
			if err := s.raft.BootstrapCluster(raft.Configuration{Servers: empty[:firstVoters]}).Error(); err != nil {
				s.log.Warn("cannot bootstrap", "error", err)
			}
		}
	}
}

func main() {
	var f flags
	command := kong.Parse(&f, kong.Name("podkv"), kong.Description("A replicated key-value server whose members are the pods of a StatefulSet."))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	command.FatalIfErrorf(run(ctx, &f, hclog.New(&hclog.LoggerOptions{Name: "podkv"})))
}
