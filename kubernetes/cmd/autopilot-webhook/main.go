// Autopilot-webhook keeps Kubernetes from taking the quorum of the raft cluster in one StatefulSet.
// docs/kubernetes.md says how to deploy it.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
	"github.com/hashicorp/go-hclog"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/autopilot/autopilot/kubernetes/webhook"
	"github.com/autopilot/autopilot/operator"
)

type flags struct {
	Namespace   string `required:"" help:"The namespace of the StatefulSet."`
	StatefulSet string `required:"" name:"statefulset" help:"The StatefulSet whose pods to guard."`
	URL         string `default:"http://{ip}:8500" help:"Where a pod's operator API is, with {ip} or {name} for the pod's (${default})."`
	CACert      string `name:"ca-cert" placeholder:"FILE" help:"The authority of the servers' certificates, if not the system's."`
	Token       string `env:"AUTOPILOT_TOKEN" help:"The token that lets the webhook reserve and retire servers."`

	Listen     string `default:":8443" placeholder:"ADDR" help:"Where to listen for the API server (${default})."`
	Cert       string `required:"" placeholder:"FILE" help:"The webhook's certificate. It is read again for each connection."`
	Key        string `required:"" placeholder:"FILE" help:"The certificate's key."`
	Kubeconfig string `placeholder:"FILE" help:"How to reach the API server. The default is the pod's service account."`
}

func (f *flags) Validate() error {
	u, err := url.Parse(f.urlOf("pod", "::1"))
	switch {
	case !strings.Contains(f.URL, "{ip}") && !strings.Contains(f.URL, "{name}"):
		return fmt.Errorf("--url must have {ip} or {name} in it, to tell the pods apart, and %q has neither", f.URL)
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "":
		return fmt.Errorf("--url must be like http://{ip}:8500, not %q", f.URL)
	}
	return nil
}

func (f *flags) urlOf(name, ip string) string {
	if strings.Contains(ip, ":") {
		ip = "[" + ip + "]"
	}
	return strings.NewReplacer("{name}", name, "{ip}", ip).Replace(f.URL)
}

// api never looks for a kubeconfig by itself, which might be for another cluster.
func (f *flags) api() (*rest.Config, error) {
	if f.Kubeconfig != "" {
		file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: f.Kubeconfig}).Load()
		if err != nil {
			return nil, fmt.Errorf("--kubeconfig: %w", err)
		}
		return clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	}
	api, err := rest.InClusterConfig()
	if err != nil {
		return nil, fmt.Errorf("outside a pod, give --kubeconfig: %w", err)
	}
	return api, nil
}

// servers returns the client for the pods, which uses no proxy and follows no redirect.
func (f *flags) servers() (*http.Client, error) {
	transport := &http.Transport{IdleConnTimeout: time.Minute}
	if f.CACert != "" {
		pem, err := os.ReadFile(f.CACert)
		if err != nil {
			return nil, fmt.Errorf("--ca-cert: %w", err)
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: x509.NewCertPool()}
		if !transport.TLSClientConfig.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--ca-cert: %s has no certificate in PEM", f.CACert)
		}
	}
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}, nil
}

func (f *flags) certificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	cert, err := tls.LoadX509KeyPair(f.Cert, f.Key)
	if err != nil {
		return nil, fmt.Errorf("--cert and --key: %w", err)
	}
	return &cert, nil
}

// run serves until ctx ends, and then finishes the reviews that it has begun.
func run(ctx context.Context, f *flags, log hclog.Logger) error {
	api, err := f.api()
	if err != nil {
		return err
	}
	servers, err := f.servers()
	if err != nil {
		return err
	}
	if _, err := f.certificate(nil); err != nil {
		return err
	}
	handler, err := webhook.NewHandler(webhook.Options{
		API: api, Namespace: f.Namespace, StatefulSet: f.StatefulSet, Logger: log,
		Client: func(pod *corev1.Pod) operator.Client {
			return operator.Client{URL: f.urlOf(pod.Name, pod.Status.PodIP), Token: strings.TrimSpace(f.Token), HTTP: servers}
		},
	})
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", f.Listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}

	mux := http.NewServeMux()
	mux.Handle("/validate", handler)
	mux.HandleFunc("GET /livez", func(http.ResponseWriter, *http.Request) {})
	web := &http.Server{
		Handler: mux, TLSConfig: &tls.Config{GetCertificate: f.certificate},
		ErrorLog:    log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
		ReadTimeout: 20 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute,
	}
	failed := make(chan error, 1)
	go func() { failed <- web.ServeTLS(listener, "", "") }()
	go handler.Run(ctx)
	log.Info("started", "address", listener.Addr(), "namespace", f.Namespace, "statefulset", f.StatefulSet)
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 15*time.Second)
	defer cancel()
	return errors.Join(web.Shutdown(ctx), web.Close())
}

func main() {
	var f flags
	command := kong.Parse(&f, kong.Name("autopilot-webhook"), kong.Description("An admission webhook that keeps Kubernetes from taking a raft cluster's quorum."))
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	command.FatalIfErrorf(run(ctx, &f, hclog.New(&hclog.LoggerOptions{Name: "webhook"})))
}
