// Podkv is the least key-value server on the packages node and pods: no gossip, and its Config in a ConfigMap.
// The folder is a kustomization that runs it in kv's place.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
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
	"github.com/autopilot/autopilot/node"
)

const (
	raftPort  = 8300
	httpPort  = "8500"
	httpsPort = "8501"
)

type flags struct {
	Namespace   string `required:"" help:"The namespace of the StatefulSet."`
	StatefulSet string `required:"" name:"statefulset" help:"The StatefulSet. The Config is in the ConfigMap of that name with -config."`
	Pod         string `required:"" help:"This pod's name."`
	IP          podIP  `required:"" help:"This pod's IP."`
	Data        string `required:"" placeholder:"DIR" help:"Where the volume is mounted."`
	Kubeconfig  string `placeholder:"FILE" help:"How to reach the API server. The default is the pod's service account."`

	Cert      string `and:"https" placeholder:"FILE" help:"The certificate with which to serve clients on port 8501 too."`
	Key       string `and:"https" placeholder:"FILE" help:"Its key."`
	Secret    string `env:"KV_SECRET" help:"At least 32 random characters that encrypt all traffic between servers. Keys then need the token."`
	Insecure  bool   `help:"Accept traffic that is not encrypted. It is needed if there is no secret."`
	SendPlain bool   `help:"Accept encrypted traffic and send none: the first round of turning encryption on."`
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

func run(ctx context.Context, f *flags) error {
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
	members, err := pods.New(pods.Options{API: api, Namespace: f.Namespace, StatefulSet: f.StatefulSet, Port: raftPort, Logger: hclog.Default()})
	if err != nil {
		return err
	}
	life, end := context.WithCancel(context.WithoutCancel(ctx)) // there is leadership to hand over after ctx
	defer end()
	go members.Run(life)

	o := node.Options{
		Dir: f.Data, FSM: &values{}, Address: net.JoinHostPort(f.IP.String(), fmt.Sprint(raftPort)), Expect: 3,
		Secret: []byte(f.Secret), Insecure: f.Insecure, SendPlain: f.SendPlain,
		Delegate: members, ConfigStore: func(*raft.Raft) autopilot.ConfigStore { return store },
		Cluster: f.Namespace + "." + f.StatefulSet, // pods' IPs pass from one cluster to another
	}
	if f.Secret == "" || f.SendPlain { // a server of the last release may run, which takes requests only there
		o.PeerAddress = func(s autopilot.Server) string {
			host, _, _ := net.SplitHostPort(string(s.Address))
			return net.JoinHostPort(host, httpPort)
		}
	}
	if o.ID, err = f.id(ctx, members); err != nil {
		return err
	}
	n, err := node.Start(ctx, o)
	if err != nil {
		return err
	}
	handler, failed := routes(n), make(chan error, 2)
	at := func(port string) *http.Server {
		return &http.Server{Addr: net.JoinHostPort(f.IP.String(), port), Handler: handler, ReadTimeout: 30 * time.Second}
	}
	go func() { failed <- at(httpPort).ListenAndServe() }()
	if f.Cert != "" {
		go func() { failed <- at(httpsPort).ListenAndServeTLS(f.Cert, f.Key) }()
	}
	slog.Info("started", "id", n.ID())

	select {
	case err = <-failed:
	case <-n.Done():
	case <-ctx.Done():
	}
	return errors.Join(err, n.Close(ctx))
}

// id is kept in the stable store, which node opens only once it has the ID.
func (f *flags) id(ctx context.Context, members *pods.Delegate) (raft.ServerID, error) {
	stable, err := raftboltdb.NewBoltStore(filepath.Join(f.Data, "raft.db"))
	if err != nil {
		return "", err
	}
	id, err := members.ID(ctx, f.Pod, stable)
	return id, errors.Join(err, stable.Close())
}

func main() {
	var f flags
	command := kong.Parse(&f, kong.Name("podkv"), kong.Description("A replicated key-value server whose members are the pods of a StatefulSet."))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	command.FatalIfErrorf(run(ctx, &f))
}
