package document

import (
	"bytes"
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
)

func TestMergesYieldToOwnKeysAndToEarlierMerges(t *testing.T) {
	v, err := File.ParseText([]byte("{<<: [{a: first, b: first, <<: {d: deep, b: deep}}, {b: second, c: second}], a: own, '<<x': 1}"))
	require.NoError(t, err)
	var tags map[string]string
	require.NoError(t, Tags(&tags)(v))
	assert.Equal(t, map[string]string{"a": "own", "b": "first", "c": "second", "d": "deep", "<<x": "1"}, tags)
}

func TestDays(t *testing.T) {
	for text, want := range map[string]time.Duration{"1d": 24 * time.Hour, "1.5d": 36 * time.Hour, "2d30m": 48*time.Hour + 30*time.Minute, "0d": 0} {
		got, err := ParseDuration(text)
		require.NoError(t, err)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"d", "1d1", "1d-1h", "1dd", "999999d"} {
		_, err := ParseDuration(text)
		assert.Error(t, err, text)
	}
}

// flatten returns the single values of v in their order.
func flatten(v Value, texts []string) []string {
	if v.children == nil {
		return append(texts, v.text)
	}
	for child := range v.children {
		texts = flatten(child, texts)
	}
	return texts
}

// The cursor finds what the library's decoder does.
func FuzzJSON(f *testing.F) {
	f.Add(` {"a\"]": [1e3, null, {}, [[]], "\\", true], "é\ud83d\ude00": {"b":-0}}`)
	f.Add("7")
	f.Fuzz(func(t *testing.T, text string) {
		if !json.Valid([]byte(text)) || len(text) > maxText {
			return
		}
		var want []string
		decoder := json.NewDecoder(strings.NewReader(text))
		decoder.UseNumber()
		for token, err := decoder.Token(); err == nil; token, err = decoder.Token() {
			if token == nil {
				token = "null"
			}
			if _, bracket := token.(json.Delim); !bracket {
				want = append(want, fmt.Sprint(token))
			}
		}
		require.Equal(t, want, flatten(jsonRoot([]byte(text)), nil))
	})
}

func nodesIn(n *yaml.Node) int {
	total := 1
	for _, child := range n.Content {
		total += nodesIn(child)
	}
	return total
}

// The estimate bounds what the parser builds, and what passes the checks costs memory in line with its size.
func FuzzYAML(f *testing.F) {
	for _, seed := range []string{"{<<: {a,a,a}}", "[a: b, \"c\":d, ? e, :]", "- - a:\n  - ? b\n# c\n- &x [1]\n- *x", "a:\u0085b:\u2028c:"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		v, err := Request.ParseText(text)
		if err == nil {
			_ = Tags(new(map[string]string))(v)
		}
		runtime.ReadMemStats(&after)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20+4000*len(text)))

		var n yaml.Node
		if File.checkYAMLText(text) == nil && yaml.NewDecoder(bytes.NewReader(text)).Decode(&n) == nil {
			require.LessOrEqual(t, nodesIn(&n), 2+countValues(text)*3/2)
		}
	})
}
