package gossip

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// A record that another server announces is refused, or survives being announced again.
func FuzzTags(f *testing.F) {
	f.Add("a", "a:8300", "zone", "1", "-3")
	f.Add("a", "a:8300", tagDrain, "1", "")
	f.Fuzz(func(t *testing.T, id, address, key, value, priority string) {
		tags := map[string]string{tagID: id, tagAddress: address, tagPriority: priority}
		tags[key] = value
		s, started, err := decode(tags)
		if err != nil {
			return
		}
		tags, err = encode(s, started)
		require.NoError(t, err)
		again, startedAgain, err := decode(tags)
		require.NoError(t, err)
		require.Equal(t, s, again)
		require.Equal(t, started, startedAgain)
	})
}
