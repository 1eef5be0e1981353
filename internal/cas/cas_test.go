package cas_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/cas"
)

// pauseAmid pauses while another writer raises MinQuorum between the load and the store, so many times.
func pauseAmid(t *testing.T, rivals int) (autopilot.Config, error) {
	store := autopilot.MemoryStore(autopilot.DefaultConfig())
	editErr := cas.Edit(t.Context(), store, func(c *autopilot.Config, index uint64) (bool, error) {
		if rivals > 0 {
			rivals--
			other := *c
			other.MinQuorum++
			set, err := store.CompareAndSet(t.Context(), other, index)
			require.NoError(t, err)
			require.True(t, set)
		}
		c.Paused = true
		return true, nil
	})
	c, _, err := store.Load(t.Context())
	require.NoError(t, err)
	return c, editErr
}

func TestEditIsMadeAgainOnWhatOthersStored(t *testing.T) {
	c, err := pauseAmid(t, 2)
	require.NoError(t, err)
	assert.True(t, c.Paused)
	assert.Equal(t, 5, c.MinQuorum)
}

func TestEditGivesUpAndChangesNothing(t *testing.T) {
	c, err := pauseAmid(t, cas.Tries)
	require.ErrorIs(t, err, cas.ErrChanged)
	assert.False(t, c.Paused)
}

func TestEditThatDeclinesWritesNothing(t *testing.T) {
	store := autopilot.MemoryStore(autopilot.DefaultConfig())
	_, before, _ := store.Load(t.Context())
	require.NoError(t, cas.Edit(t.Context(), store, func(*autopilot.Config, uint64) (bool, error) { return false, nil }))
	_, after, _ := store.Load(t.Context())
	assert.Equal(t, before, after)
}
