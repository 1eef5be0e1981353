package node

import (
	"cmp"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"slices"
	"time"
)

// All servers of a cluster derive the same certificate and the same gossip key from a secret. These names are
// part of that, so a release that changed one could not talk to an earlier one.
const (
	certificateName = "autopilot-node"
	forCertificate  = "autopilot node certificate"
	forGossip       = "autopilot node gossip key"
)

func derive(secret []byte, purpose string) []byte {
	key, _ := hkdf.Key(sha256.New, secret, nil, purpose, 32) // it fails only for a short secret or a long key
	return key
}

// certificateOf returns a certificate that is its own authority. It does not expire, so no clock can stop a cluster.
func certificateOf(secret []byte) (tls.Certificate, error) {
	key := ed25519.NewKeyFromSeed(derive(secret, forCertificate))
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: certificateName}, DNSNames: []string{certificateName},
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
		KeyUsage: x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		IsCA: true, BasicConstraintsValid: true, // so that it still verifies if another version of Go encodes it in another way
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return tls.Certificate{}, err
	}
	leaf, err := x509.ParseCertificate(der)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

// tlsOf returns the settings for both ends of a connection, or nil if nothing is encrypted.
func tlsOf(o *Options) (*tls.Config, error) {
	c := o.TLS.Clone()
	if len(o.Secret) > 0 {
		c = &tls.Config{MinVersion: tls.VersionTLS13, ServerName: certificateName, RootCAs: x509.NewCertPool()}
		for _, secret := range slices.Concat([][]byte{o.Secret}, o.OtherSecrets) {
			certificate, err := certificateOf(secret)
			if err != nil {
				return nil, err
			}
			c.RootCAs.AddCert(certificate.Leaf)
			if c.Certificates == nil {
				c.Certificates = []tls.Certificate{certificate}
			}
		}
	}
	if c != nil {
		c.ClientAuth, c.ClientCAs = tls.RequireAndVerifyClientCert, cmp.Or(c.ClientCAs, c.RootCAs)
		c.NextProtos, c.SessionTicketsDisabled = nil, true
	}
	return c, nil
}

// gossipKeys are in memberlist's terms, which need a first key even to send nothing encrypted.
type gossipKeys struct {
	first                    []byte
	others                   [][]byte
	sendsPlain, acceptsPlain bool
}

func gossipKeysOf(o *Options) gossipKeys {
	keys := slices.Clone(o.GossipKeys)
	if len(keys) == 0 && len(o.Secret) > 0 {
		for _, secret := range slices.Concat([][]byte{o.Secret}, o.OtherSecrets) {
			keys = append(keys, derive(secret, forGossip))
		}
		if o.SendPlain {
			keys = slices.Insert(keys, 0, nil)
		} else if o.Insecure {
			keys = append(keys, nil)
		}
	}
	empty := func(key []byte) bool { return len(key) == 0 }
	if len(keys) == 0 {
		keys = append(keys, nil)
	}
	k := gossipKeys{sendsPlain: empty(keys[0]), acceptsPlain: slices.ContainsFunc(keys, empty)}
	if keys = slices.DeleteFunc(keys, empty); len(keys) > 0 {
		k.first, k.others = keys[0], keys[1:]
	}
	return k
}
