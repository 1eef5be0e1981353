package version_test

import (
	"cmp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/version"
)

func TestOrder(t *testing.T) {
	ascending := []string{ // those in one string are equal
		"v0.0.0-20240101120000-7f3a9c1d2e4b",
		"1.4.0-rc1 1.4.0rc1 v1.4.0-rc1-dirty",
		"v1.4.0-rc1-3-gabcdef0",
		"1.4.0-rc2",
		"1.4 v1.4.0 1.4.0+ent 1.4.0+7f3a9c1 v1.4.0-0-g7f3a9c1 v1.4.0-dirty",
		"v1.4.0-9-gfffffff",
		"v1.4.0-12-g7f3a9c1 1.4.0-12-g1234567-dirty v1.4.0-12-g7f3a9c1+ent",
		"v1.4.1-0.20240101120000-7f3a9c1d2e4b",
		"1.4.1", "1.10.0", "2rc1", "2 v2", "v2-1-gabcd", "41", "2024.01.15", "999999", "v1234567",
		"20240115", "20240201", "1705276800", "20240115093000",
	}
	for i, these := range ascending {
		for j, those := range ascending {
			for a := range strings.FieldsSeq(these) {
				for b := range strings.FieldsSeq(those) {
					va, okA := version.Parse(a)
					vb, okB := version.Parse(b)
					require.True(t, okA && okB, "%s, %s", a, b)
					assert.Equal(t, cmp.Compare(i, j), va.Compare(vb), "%s, %s", a, b)
				}
			}
		}
	}
}

func TestNoVersion(t *testing.T) {
	for _, text := range []string{
		"", "latest", "7f3a9c1", "7F3A9C1", "v7f3a9c1", "7f3a9c1-dirty", "7f3a9c1+ent", "7f3a9c1.1", "f3a9c17", "123456e", "12e4567",
		"1234567", "0123456", "98765432", "1234567-dirty", "7f3a9c1d2e4b5a69788796a5b4c3d2e1f0011223", "main-12-g7f3a9c1",
		"1.0.0-" + strings.Repeat("a", 300),
	} {
		_, ok := version.Parse(text)
		assert.False(t, ok, text)
	}
}

func TestExplain(t *testing.T) {
	for _, c := range [][3]string{
		{"1.9.0", "1.10.0-rc1", "1.10.0-rc1 counts as newer than 1.9.0, as its number is higher"},
		{"1.0.0-rc2", "1.0.0-rc1", "1.0.0-rc2 counts as newer than 1.0.0-rc1, as its pre-release suffix sorts later"},
		{"v1.4.0", "v1.4.0-9-gfffffff", "v1.4.0-9-gfffffff counts as newer than v1.4.0, as it is more commits past the same tag"},
		{"1.4.0+a", "1.4.0+b", "1.4.0+a and 1.4.0+b count as the same version, as they differ in nothing that has an order"},
	} {
		assert.Equal(t, c[2], version.Explain(c[0], c[1]))
	}
}
