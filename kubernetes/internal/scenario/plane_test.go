//go:build linux

package scenario

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	core "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/autopilot/autopilot/internal/testkit/installed"
	"github.com/autopilot/autopilot/internal/testkit/racy"
)

// patience bounds every wait. It is far above the need, for a busy machine's sake.
const patience = 3 * time.Minute

const checkout = "../../.."

// A controlPlane is shared by the tests, each of which has its own namespaces and Nodes.
type controlPlane struct {
	dir, ip   string
	admin     string // a kubeconfig
	api       *rest.Config
	core      *core.CoreV1Client
	processes []*process
}

var (
	plane      controlPlane
	startPlane = sync.OnceValue(plane.start)
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "4") // they mostly wait, so the number of cores is no guide
	m.Run()
	for _, p := range plane.processes {
		p.kill()
	}
	_ = os.RemoveAll(plane.dir) // it is in the system's temporary folder
}

func needPlane(t *testing.T) {
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl"} {
		installed.Program(t, name)
	}
	require.NoError(t, startPlane())
}

func (c *controlPlane) path(name string) string { return filepath.Join(c.dir, name) }

func (c *controlPlane) start() (err error) {
	c.dir, err = os.MkdirTemp("", "control-plane")
	if err != nil {
		return err
	}
	if err := errors.Join(c.buildImage(checkout, "image"), c.writeClientCertificate()); err != nil {
		return err
	}
	c.ip = nextIP()
	address, token := c.ip+":6443", rand.Text()
	c.admin = c.path("admin")
	err = errors.Join(
		c.writeSigningKey(),
		c.writeKubeconfig(c.admin, address, token),
		os.WriteFile(c.path("tokens"), []byte(token+",admin,admin,system:masters\n"), 0o600),
		os.WriteFile(c.path("audit-policy"), []byte(auditPolicy), 0o600))
	if err != nil {
		return err
	}

	etcd, peer := "http://"+c.ip+":2379", "http://"+c.ip+":2380"
	err = errors.Join(
		c.run("etcd", "--data-dir="+c.path("etcd"), "--unsafe-no-fsync", "--listen-client-urls="+etcd, "--advertise-client-urls="+etcd,
			"--listen-peer-urls="+peer, "--initial-advertise-peer-urls="+peer, "--initial-cluster=default="+peer),
		c.run("kube-apiserver", "--etcd-servers="+etcd, "--bind-address="+c.ip, "--advertise-address="+c.ip, "--secure-port=6443",
			"--endpoint-reconciler-type=none", "--cert-dir="+c.dir, "--token-auth-file="+c.path("tokens"), "--authorization-mode=RBAC",
			"--service-account-issuer=https://"+address, "--service-account-key-file="+c.path("signing-key"),
			"--service-account-signing-key-file="+c.path("signing-key"),
			"--service-cluster-ip-range="+serviceRange(),        // so that it calls the webhook's Service on loopback
			"--disable-admission-plugins=TaintNodesByCondition", // no controller would take the taint off again
			"--admission-control-config-file="+c.path("admission"),
			"--audit-policy-file="+c.path("audit-policy"), "--audit-log-path="+c.path("audit")))
	if err != nil {
		return err
	}
	c.api = &rest.Config{Host: "https://" + address, BearerToken: token, QPS: -1, TLSClientConfig: rest.TLSClientConfig{CAFile: c.path("apiserver.crt")}}
	err = c.await(func(ctx context.Context) error {
		c.core, err = core.NewForConfig(c.api)
		if err != nil {
			return err
		}
		return c.core.RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	})
	if err != nil {
		return err
	}

	err = c.run("kube-controller-manager", "--kubeconfig="+c.admin, "--secure-port=0", "--leader-elect=false", "--use-service-account-credentials",
		"--flex-volume-plugin-dir="+c.path("plugins"), "--controllers=statefulset,deployment,replicaset,disruption,garbagecollector,"+
			"namespace,serviceaccount,pvc-protection,persistentvolume-binder,taint-eviction-controller,"+
			"daemonset") // for its index of pods by Node, which the one before needs
	if err != nil {
		return err
	}
	return c.await(func(ctx context.Context) error {
		_, err := c.core.ServiceAccounts("default").Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

// buildImage runs the Dockerfile's builds.
func (c *controlPlane) buildImage(checkout, image string) error {
	dockerfile, err := os.ReadFile(checkout + "/kubernetes/deploy/Dockerfile")
	if err != nil {
		return err
	}
	for line := range strings.Lines(string(dockerfile)) {
		args, found := strings.CutPrefix(line, "RUN go ")
		if !found {
			continue
		}
		if racy.Detector && strings.Contains(args, "-C kubernetes") { // as the test itself, so the dependencies are built already
			args = strings.Replace(args, " -o ", " -race -o ", 1)
		}
		build := exec.Command("go", strings.Fields(args)...)
		build.Env = append(build.Environ(), "GOFLAGS=-buildvcs=false")
		build.Dir, build.Args[slices.Index(build.Args, "/out/")] = checkout, c.path(image)+"/"
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", build, err, output)
		}
	}
	return nil
}

func (c *controlPlane) run(name string, args ...string) error {
	p, err := startProcess(c.path(name+".log"), nil, name, args...)
	if err == nil {
		c.processes = append(c.processes, p)
	}
	return err
}

func (c *controlPlane) await(try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for {
		err := try(ctx)
		if err == nil {
			return nil
		}
		for _, p := range c.processes {
			if p.ended() {
				return fmt.Errorf("%s has ended:\n%s", p.cmd.Path, p.tail())
			}
		}
		if !pause(ctx) {
			return fmt.Errorf("%w\n%s", err, c.processes[len(c.processes)-1].tail())
		}
	}
}

func (c *controlPlane) writeSigningKey() error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return err
	}
	return os.WriteFile(c.path("signing-key"), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), 0o600)
}

// writeClientCertificate gives the API server one to show to webhooks.
func (c *controlPlane) writeClientCertificate() error {
	output, err := exec.Command("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-subj", "/CN=api-server",
		"-keyout", c.path("client.key"), "-out", c.path("client.crt")).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w: %s", err, output)
	}
	return errors.Join(
		os.WriteFile(c.path("webhook-users"), fmt.Appendf(nil, "apiVersion: v1\nkind: Config\nusers: [{name: '*', user: {client-certificate: %q, client-key: %q}}]\n",
			c.path("client.crt"), c.path("client.key")), 0o600),
		os.WriteFile(c.path("admission"), fmt.Appendf(nil, `
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins: [{name: ValidatingAdmissionWebhook, configuration: {apiVersion: apiserver.config.k8s.io/v1, kind: WebhookAdmissionConfiguration, kubeConfigFile: %q}}]
`, c.path("webhook-users")), 0o600))
}

func (c *controlPlane) writeKubeconfig(path, address, token string) error {
	return os.WriteFile(path, fmt.Appendf(nil, `
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://%s", certificate-authority: %q}}]
users: [{name: test, user: {token: %q}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
`, address, c.path("apiserver.crt"), token), 0o600)
}

// auditPolicy records what the manifests' service accounts ask for.
const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
rules:
  - {level: None, userGroups: ["system:serviceaccounts:kube-system"]}
  - {level: Metadata, userGroups: ["system:serviceaccounts"], omitStages: [RequestReceived]}
`
