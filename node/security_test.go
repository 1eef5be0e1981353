package node_test

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"io"
	"math/big"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/testkit/output"
	"github.com/autopilot/autopilot/node"
)

// keepsOut has a server with other keys, one with none, a plain raft and a plain HTTP client call a cluster.
func keepsOut(t *testing.T, servers []*server, otherKeys func(*node.Options)) {
	servers[0].write("private")
	for _, keys := range []func(*node.Options){otherKeys, func(o *node.Options) { o.Secret = nil }} {
		o := optionsFor(t, 1, keys)[0]
		o.ID, o.Join, o.Expect = "z", []string{servers[0].Address()}, 0
		stranger := start(t, o)
		stranger.logs("cannot join")
		assert.Empty(t, stranger.journal.all())
		stranger.stop()
		o.WithoutGossip, o.GossipKeys = true, nil
		stranger = start(t, o)
		stranger.logs("no leader has taken this server's call")
		assert.Empty(t, stranger.Autopilot().Members())
	}

	plain, err := raft.NewTCPTransport("127.0.0.1:0", nil, 1, time.Second, io.Discard)
	require.NoError(t, err)
	defer plain.Close()
	for _, s := range servers {
		call := &raft.AppendEntriesRequest{RPCHeader: raft.RPCHeader{ProtocolVersion: 3, ID: []byte("z"), Addr: []byte("z")}, Term: 1000}
		require.Error(t, plain.AppendEntries(s.ID(), raft.ServerAddress(s.Address()), call, new(raft.AppendEntriesResponse)))
		assert.Less(t, s.Raft().CurrentTerm(), uint64(1000))
		resp, err := http.Get("http://" + s.Address() + "/standing") //nolint:bodyclose // there is none
		require.Error(t, err, resp)
		s.logs("refusing a connection")
	}
	servers[0].seesVoters(len(servers))
}

func TestTheWrongSecretAndAPlainConnectionChangeNothing(t *testing.T) {
	t.Parallel()
	keepsOut(t, trio(t), func(o *node.Options) { o.Secret = otherSecret })
}

// ownTLS returns options with a new authority.
func ownTLS(t *testing.T) func(*node.Options) {
	public, key, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{SerialNumber: big.NewInt(1), IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, key)
	require.NoError(t, err)
	leaf, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	config := &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(leaf)
	return func(o *node.Options) { o.Secret, o.TLS, o.GossipKeys = nil, config, [][]byte{key.Seed()} }
}

func TestOwnCertificates(t *testing.T) {
	t.Parallel()
	keepsOut(t, trio(t, ownTLS(t)), ownTLS(t))
}

// tap passes on what comes to one address, over TCP and UDP, and keeps a copy of both ways.
func tap(t *testing.T, from, to string, seen io.Writer) {
	streams, err := net.Listen("tcp", from)
	require.NoError(t, err)
	packets, err := net.ListenPacket("udp", from)
	require.NoError(t, err)
	target, err := net.ResolveUDPAddr("udp", to)
	require.NoError(t, err)
	var work sync.WaitGroup
	t.Cleanup(func() { streams.Close(); packets.Close(); work.Wait() })
	pipe := func(a, b net.Conn) { _, _ = io.Copy(a, io.TeeReader(b, seen)); a.Close(); b.Close() }
	work.Go(func() {
		for in, err := streams.Accept(); err == nil; in, err = streams.Accept() {
			if out, err := net.Dial("tcp", to); err == nil {
				work.Go(func() { pipe(in, out) })
				work.Go(func() { pipe(out, in) })
			} else {
				in.Close()
			}
		}
	})
	work.Go(func() {
		buffer := make([]byte, 1<<16)
		for n, _, err := packets.ReadFrom(buffer); err == nil; n, _, err = packets.ReadFrom(buffer) {
			_, _ = seen.Write(buffer[:n])
			_, _ = packets.WriteTo(buffer[:n], target)
		}
	})
}

func TestNothingBetweenServersIsInTheClear(t *testing.T) {
	t.Parallel()
	words := []string{"private words", "PrevLogEntry", "/v1/autopilot/history", token, "Incarnation"}
	overhear := func(key []byte) (heard []string) {
		seen := new(output.Buffer)
		servers := byRole(trio(t, func(o *node.Options) {
			o.Secret, o.Bind = key, free.Next()
			tap(t, o.Address, o.Bind, seen)
		}))
		servers[1].write(words[0])
		servers[1].pause()
		eventually(t, "the history is copied", func() bool { return strings.Contains(servers[2].ask("GET /v1/autopilot/history", ""), "pause") })
		return slices.DeleteFunc(slices.Clone(words), func(word string) bool { return !strings.Contains(seen.String(), word) })
	}
	assert.Subset(t, overhear(nil), words[:4], "the tap hears a cluster without a secret; gossip is compressed")
	assert.Empty(t, overhear(secret))
}

func TestTheSecretChangesByRollingRestarts(t *testing.T) {
	t.Parallel()
	servers := trio(t)
	written := slices.Concat(
		roll(servers, func(o *node.Options) { o.OtherSecrets = [][]byte{otherSecret} }),
		roll(servers, func(o *node.Options) { o.Secret, o.OtherSecrets = otherSecret, [][]byte{secret} }),
		roll(servers, func(o *node.Options) { o.OtherSecrets = nil }))
	servers[0].has(written...)
	keepsOut(t, servers, func(o *node.Options) { o.Secret = secret })
}

func TestEncryptionIsTurnedOnInThreeRounds(t *testing.T) {
	t.Parallel()
	servers := trio(t, func(o *node.Options) { o.Secret = nil })
	written := slices.Concat(
		roll(servers, func(o *node.Options) { o.Secret, o.Insecure, o.SendPlain = secret, true, true }),
		roll(servers, func(o *node.Options) { o.SendPlain = false }),
		roll(servers, func(o *node.Options) { o.Insecure = false }))
	servers[0].has(written...)
	keepsOut(t, servers, func(o *node.Options) { o.Secret = otherSecret })
}

func TestWhoNeedsTheToken(t *testing.T) {
	t.Parallel()
	for _, key := range [][]byte{nil, secret} {
		s := form(t, optionsFor(t, 1, func(o *node.Options) { o.Secret = key }))[0]
		eventually(t, "it is ready", func() bool { return s.Ready() == nil })
		read := map[bool]string{true: "200", false: "403"}[key == nil]
		for request, want := range map[string]string{
			"GET /livez": "200", "GET /readyz": "200", "GET /ui": "200", "GET /ui/page.js": "200",
			"GET /metrics": read, "GET /standing": read, "GET /v1/autopilot/state": read, "GET /v1/autopilot/history": read,
			"GET /v1/operator/raft/configuration": read, "POST /write": read, "POST /leave": "403", "POST /v1/autopilot/pause": "403",
		} {
			assert.Equal(t, want, s.ask(request, "", "Authorization: ")[:3], request)
			if strings.HasPrefix(request, "GET") {
				assert.Equal(t, "200", s.ask(request, "")[:3], request)
			}
		}
		assert.False(t, s.sees("a State", func(autopilot.State) bool { return true }).Config.Paused)
		assert.False(t, bytes.Contains([]byte(s.log.String()), []byte(token)))
	}
}

func TestOnLoopbackTheHostIsChecked(t *testing.T) {
	t.Parallel()
	s := form(t, optionsFor(t, 1, func(o *node.Options) { o.Secret, o.Hosts = nil, []string{"proxy.test"} }))[0]
	for host, want := range map[string]string{"localhost:1": "200", "[::1]:1": "200", "Proxy.test.": "200", "page.test": "421", "localhost.page.test": "421"} {
		for _, request := range []string{"GET /v1/autopilot/state", "GET /metrics", "POST /write"} {
			assert.Equal(t, want, s.ask(request, "", "Host: "+host)[:3], "%s at %s", request, host)
		}
	}
	assert.Equal(t, "403", s.ask("POST /write", "", "Sec-Fetch-Site: cross-site")[:3])
}
