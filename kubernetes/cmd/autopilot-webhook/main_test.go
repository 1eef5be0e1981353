package main

import (
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func write(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestBadFlags(t *testing.T) {
	api := httptest.NewServer(http.NotFoundHandler())
	defer api.Close()
	kubeconfig := write(t, `{"clusters": [{"name": "a", "cluster": {"server": "`+api.URL+`"}}],
		"contexts": [{"name": "a", "context": {"cluster": "a"}}], "current-context": "a"}`)
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	t.Setenv("KUBECONFIG", kubeconfig) // which it must not take by itself
	t.Setenv("WEBHOOK_SECRET", strings.Repeat("a1", 16)+"\n")
	junk := write(t, "junk")

	for message, args := range map[string][]string{
		"--url must have {ip} or {name}":        {"--url=http://127.0.0.1:8500"},
		"--url must be like":                    {"--url={ip}:8500"},
		"would send the token over plain HTTP":  {"--url=http://{ip}:8500"},
		"could keep servers reserved":           {"--secret="},
		"the secret must have 32":               {"--secret=short"},
		"--client-name needs --client-ca":       {"--client-name=x"},
		"outside a pod, give --kubeconfig":      nil,
		"--kubeconfig: ":                        {"--kubeconfig=" + junk},
		"has no certificate in PEM":             {"--kubeconfig=" + kubeconfig, "--ca-cert=" + junk},
		"--cert and --key: tls: failed to find": {"--kubeconfig=" + kubeconfig},
	} {
		var f flags
		_, err := kong.Must(&f).Parse(append(args, "--namespace=a", "--statefulset=b", "--listen=127.0.0.1:0", "--cert="+junk, "--key="+junk))
		if err == nil {
			err = run(t.Context(), &f, hclog.NewNullLogger())
		}
		assert.ErrorContains(t, err, message)
	}
}

func TestURLOfAPod(t *testing.T) {
	assert.Equal(t, "http://[::1]:8500", (&flags{URL: "http://{ip}:8500"}).urlOf("kv-0", "::1"))
	assert.Equal(t, "https://kv-0.peers/admin", (&flags{URL: "https://{name}.peers/admin"}).urlOf("kv-0", "::1"))
}

func TestServersAreTrustedByTheirAuthorityAndCannotRedirectTheToken(t *testing.T) {
	server := httptest.NewTLSServer(http.RedirectHandler("/elsewhere", http.StatusTemporaryRedirect))
	defer server.Close()
	f := flags{CACert: write(t, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})))}
	client, err := f.servers()
	require.NoError(t, err)
	response, err := client.Get(server.URL)
	require.NoError(t, err)
	defer response.Body.Close()
	assert.Equal(t, http.StatusTemporaryRedirect, response.StatusCode)
}
