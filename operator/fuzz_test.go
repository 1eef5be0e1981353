package operator

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// What a body of Consul's or Vault's sets reads the same when it is written plainly.
func FuzzSettings(f *testing.F) {
	f.Add(`{"Wait": 7e8, "count": "3", "off": true, "tag": "zone"}`)
	f.Add(`{"wait": "1m30s", "count": null, "off": "false"}`)
	type settings struct {
		wait  time.Duration
		count int
		on    bool
		tag   string
	}
	read := func(body string) (s settings, err error) {
		err = readSettings([]byte(body), map[string]func(json.RawMessage) error{
			"wait": duration(&s.wait, "s"), "count": wholeNumber(&s.count), "off": negated(&s.on), "tag": text(&s.tag),
		})
		return s, err
	}
	f.Fuzz(func(t *testing.T, body string) {
		s, err := read(body)
		if err != nil {
			return
		}
		tag, err := json.Marshal(s.tag)
		require.NoError(t, err)
		again, err := read(fmt.Sprintf(`{"wait": %q, "count": %d, "off": %t, "tag": %s}`, s.wait, s.count, !s.on, tag))
		require.NoError(t, err)
		require.Equal(t, s, again)
	})
}
