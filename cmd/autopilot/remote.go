package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"
	"unicode"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/operator"
)

// remote has the flags that lead to a live cluster.
type remote struct {
	Addr       string `env:"AUTOPILOT_ADDR" default:"127.0.0.1:8500" placeholder:"URL,..." help:"One or more servers of the cluster, or of a Consul or Vault to look at (${default})."`
	CACert     string `name:"ca-cert" env:"AUTOPILOT_CACERT" placeholder:"FILE" help:"Trust only the certificates in this PEM file."`
	ClientCert string `env:"AUTOPILOT_CLIENT_CERT" and:"client" placeholder:"FILE" help:"A certificate to show the server."`
	ClientKey  string `env:"AUTOPILOT_CLIENT_KEY" and:"client" placeholder:"FILE" help:"Its key."`
}

// client connects as the flags say. The token has no flag, which ps would show.
func (r *remote) client() (operator.Client, error) {
	config, scheme := &tls.Config{MinVersion: tls.VersionTLS12}, "http://"
	if r.CACert != "" {
		pem, err := os.ReadFile(r.CACert)
		if err != nil {
			return operator.Client{}, err
		}
		config.RootCAs, scheme = x509.NewCertPool(), "https://"
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return operator.Client{}, fmt.Errorf("%s has no certificate in PEM", r.CACert)
		}
	}
	if r.ClientCert != "" {
		pair, err := tls.LoadX509KeyPair(r.ClientCert, r.ClientKey)
		if err != nil {
			return operator.Client{}, fmt.Errorf("the client's certificate: %w", err)
		}
		config.Certificates, scheme = []tls.Certificate{pair}, "https://"
	}
	urls := splitAddresses(r.Addr)
	if len(urls) == 0 {
		return operator.Client{}, errors.New("--addr names no server")
	}
	web := &http.Client{
		Timeout: 30 * time.Second, Transport: &http.Transport{TLSClientConfig: config, Proxy: http.ProxyFromEnvironment},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	var servers []operator.Client
	for _, address := range urls {
		if !strings.Contains(address, "://") {
			address = scheme + address
		}
		// A mistyped one must not wait to be noticed until the others are down.
		if u, err := url.Parse(address); err != nil {
			return operator.Client{}, fmt.Errorf("--addr: %w", err)
		} else if u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			return operator.Client{}, fmt.Errorf("--addr: %q is neither a host and port nor a URL with http or https", u.Redacted())
		}
		servers = append(servers, operator.Client{URL: address, HTTP: web})
	}
	client := operator.AnyOf(servers...)
	client.Token = strings.TrimSpace(os.Getenv("AUTOPILOT_TOKEN")) // set here, it stays out of the requests for a Consul's or Vault's routes
	return client, nil
}

func splitAddresses(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

type statusReader interface {
	Status(context.Context) (operator.Status, error)
}

// currentState returns the leader's State, and never an old one.
func currentState(e *env, c statusReader) (autopilot.State, error) {
	status, err := c.Status(e.ctx)
	if err == nil && status.Notice != "" {
		err = errors.New(status.Notice)
	}
	if err != nil {
		return autopilot.State{}, err
	}
	return *status.State, nil
}
