// Autopilot-webhook keeps Kubernetes from taking the quorum of the raft cluster in one StatefulSet.
// docs/kubernetes.md says how to deploy it.
package main

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"path"
	"regexp"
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
	URL         string `default:"https://{ip}:8501" help:"Where a pod's operator API is, with {ip} or {name} for the pod's (${default})."`
	CACert      string `name:"ca-cert" env:"AUTOPILOT_CACERT" placeholder:"FILE" help:"The authority of the servers' certificates, if not the system's."`
	ServerName  string `env:"AUTOPILOT_SERVER_NAME" placeholder:"NAME" help:"The name in those certificates, if that is not the host in --url."`
	Token       string `env:"AUTOPILOT_TOKEN" help:"The token that lets the webhook reserve and retire servers."`

	Listen     string `default:":8443" placeholder:"ADDR" help:"Where to listen for the API server (${default})."`
	Cert       string `required:"" placeholder:"FILE" help:"The webhook's certificate. It is read again for each connection."`
	Key        string `required:"" placeholder:"FILE" help:"The certificate's key."`
	Secret     string `env:"WEBHOOK_SECRET" help:"Serve only /validate/SECRET, so that only the API server can call. It has 32 or more lower-case letters and digits."`
	ClientCA   string `name:"client-ca" placeholder:"FILE" help:"Serve only callers with a certificate from this authority."`
	ClientName string `placeholder:"NAME" help:"The common name that their certificate must have."`
	Insecure   bool   `help:"Send the token over plain HTTP if --url says so, and serve any caller if there is no --secret or --client-ca."`
	Kubeconfig string `placeholder:"FILE" help:"How to reach the API server. The default is the pod's service account."`
}

func (f *flags) Validate() error {
	f.Secret = strings.TrimSpace(f.Secret)
	u, err := url.Parse(f.urlOf("pod", "::1"))
	switch {
	case !strings.Contains(f.URL, "{ip}") && !strings.Contains(f.URL, "{name}"):
		return fmt.Errorf("--url must have {ip} or {name} in it, to tell the pods apart, and %q has neither", f.URL)
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "":
		return fmt.Errorf("--url must be like https://{ip}:8501, not %q", f.URL)
	case u.Scheme == "http" && !f.Insecure:
		return errors.New("--url would send the token over plain HTTP; use https, or else --insecure")
	case f.Secret == "" && f.ClientCA == "" && !f.Insecure:
		return errors.New("whoever reaches the webhook could keep servers reserved, and so block every drain; set $WEBHOOK_SECRET or --client-ca, or else --insecure")
	case f.Secret != "" && !regexp.MustCompile(`^[a-z0-9]{32,253}$`).MatchString(f.Secret): // what Kubernetes takes in a path
		return errors.New("the secret must have 32 to 253 lower-case letters and digits; make one with: openssl rand -hex 32")
	case f.ClientName != "" && f.ClientCA == "":
		return errors.New("--client-name needs --client-ca")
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
	authority, err := readAuthority("--ca-cert", f.CACert)
	if err != nil {
		return nil, err
	}
	transport := &http.Transport{IdleConnTimeout: time.Minute, TLSClientConfig: &tls.Config{RootCAs: authority, ServerName: f.ServerName}}
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}, nil
}

// readAuthority returns nil for no file.
func readAuthority(flag, file string) (*x509.CertPool, error) {
	if file == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s: %s has no certificate in PEM", flag, file)
	}
	return pool, nil
}

// forAPIServer keeps other callers out. Nothing in a review shows whether a pod is really about to go.
func (f *flags) forAPIServer(h http.Handler) http.Handler {
	want := sha256.Sum256([]byte(path.Join("/validate", f.Secret)))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		got, chains := sha256.Sum256([]byte(r.URL.Path)), r.TLS.VerifiedChains
		switch {
		case subtle.ConstantTimeCompare(want[:], got[:]) != 1:
			http.Error(w, "the webhook's path is /validate, followed by its secret if it has one", http.StatusForbidden)
		case f.ClientCA != "" && (len(chains) == 0 || f.ClientName != "" && chains[0][0].Subject.CommonName != f.ClientName):
			http.Error(w, "the webhook needs the API server's client certificate", http.StatusForbidden)
		default:
			h.ServeHTTP(w, r)
		}
	})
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
	config := &tls.Config{GetCertificate: f.certificate}
	if config.ClientCAs, err = readAuthority("--client-ca", f.ClientCA); err != nil {
		return err
	} else if config.ClientCAs != nil {
		config.ClientAuth = tls.VerifyClientCertIfGiven // the kubelet's probe has none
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
	mux.Handle("/", f.forAPIServer(handler))
	mux.HandleFunc("GET /livez", func(http.ResponseWriter, *http.Request) {})
	web := &http.Server{
		Handler: mux, TLSConfig: config,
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
