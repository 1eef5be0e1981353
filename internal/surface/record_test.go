package surface

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRecordingTakesInAdditionsOnly(t *testing.T) {
	const before = "a\r\nc\r\n"
	for name, c := range map[string]struct {
		facts      []string
		record     bool
		err, after string
	}{
		"the same":            {[]string{"c", "a", "a"}, false, "", before},
		"one more":            {[]string{"a", "b", "c"}, false, "--record", before},
		"one more, recording": {[]string{"c", "b", "a"}, true, "", "a\nb\nc\n"},
		"one less":            {[]string{"a"}, false, "gone  c", before},
		"renamed, recording":  {[]string{"a", "d"}, true, "gone  c\nnew   d", before},
	} {
		t.Run(name, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "surface.txt")
			require.NoError(t, os.WriteFile(path, []byte(before), 0o600))
			if _, err := compare(path, c.facts, c.record); c.err == "" {
				assert.NoError(t, err)
			} else {
				assert.ErrorContains(t, err, c.err)
			}
			after, err := os.ReadFile(path)
			require.NoError(t, err)
			assert.Equal(t, c.after, string(after))
		})
	}
}

func TestAMissingRecordIsNotMadeAnew(t *testing.T) {
	_, err := compare(filepath.Join(t.TempDir(), "surface.txt"), []string{"a"}, true)
	assert.ErrorIs(t, err, fs.ErrNotExist)
}
