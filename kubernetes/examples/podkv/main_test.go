package main

import (
	"testing"

	"github.com/alecthomas/kong"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestIPFlag(t *testing.T) {
	parse := func(ip string) (string, error) {
		var f flags
		_, err := kong.Must(&f).Parse([]string{"--namespace=n", "--statefulset=s", "--pod=p", "--data=d", "--ip=" + ip})
		return f.IP.String(), err
	}
	for ip, want := range map[string]string{"127.0.0.1": "127.0.0.1", "::1": "::1", "[::1]": "::1"} {
		got, err := parse(ip)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, ip := range []string{"[::1]:8300", "127.0.0.1:8300", "[::1", "[127.0.0.1]", "localhost", ""} {
		_, err := parse(ip)
		assert.ErrorContains(t, err, "an IP address without a port", ip)
	}
}
