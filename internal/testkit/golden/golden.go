// Package golden holds what users meet to files in testdata, so that a reviewer sees each change to it.
package golden

import (
	"encoding/json"
	"flag"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "rewrite the golden files")

// Check compares a text with testdata/NAME.golden.
func Check(t *testing.T, name, text string) {
	t.Helper()
	file := filepath.Join("testdata", name+".golden")
	if *update {
		require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
	}
	want, err := os.ReadFile(file)
	require.NoError(t, err)
	assert.Equal(t, string(want), text, "if the change to %s is meant, run this test with -update", file)
}

// Fields lists what a JSON text has, in lines such as "$.servers[].id string".
func Fields(t *testing.T, text string) string {
	t.Helper()
	return strings.Join(fields(t, []byte(text)), "\n") + "\n"
}

// FieldsOf lists every field that the JSON of a T can have, and marks those that it may leave out.
func FieldsOf[T any](t *testing.T) string {
	t.Helper()
	filledTo := func(depth int) []string {
		var value T
		fill(reflect.ValueOf(&value).Elem(), depth, nil)
		data, err := json.Marshal(value)
		require.NoError(t, err)
		return fields(t, data)
	}
	var text strings.Builder
	for _, field := range filledTo(100) {
		path, _, _ := strings.Cut(field, " ")
		dot := max(0, strings.LastIndex(path, "."))
		object, key := path[:dot], path[dot:]
		whenZero := "\n" + strings.Join(filledTo(strings.Count(object, ".")), "\n")
		has := func(path string) bool { return strings.Contains(whenZero, "\n"+path+" ") }
		if !strings.ContainsAny(key, "[*") && has(object) && !has(path) {
			field += ", optional"
		}
		text.WriteString(field + "\n")
	}
	return text.String()
}

func fields(t *testing.T, data []byte) []string {
	t.Helper()
	found := map[string]bool{}
	var walk func(path string, value any)
	walk = func(path string, value any) {
		kind := "null"
		switch value := value.(type) {
		case map[string]any:
			kind = "object"
			for key, inner := range value {
				walk(path+"."+key, inner)
			}
		case []any:
			kind = "array"
			for _, inner := range value {
				walk(path+"[]", inner)
			}
		case string:
			kind = "string"
		case float64:
			kind = "number"
		case bool:
			kind = "boolean"
		}
		found[path+" "+kind] = true
	}
	var root any
	require.NoError(t, json.Unmarshal(data, &root), "%s", data)
	walk("$", root)
	return slices.Sorted(maps.Keys(found))
}

// fill sets v and what is in it, down to a depth of keys. A list or a map gets one element, unless
// that would be of a type which encloses it.
func fill(v reflect.Value, depth int, enclosing []reflect.Type) {
	kind := v.Kind()
	switch {
	case depth < 0, !v.CanSet() && kind != reflect.Struct:
	case v.Type() == reflect.TypeFor[time.Time]() && v.CanSet():
		v.Set(reflect.ValueOf(time.Unix(1, 0)))
	case kind == reflect.Struct && !slices.Contains(enclosing, v.Type()):
		for i := range v.NumField() {
			below := depth - 1
			if f := v.Type().Field(i); f.Anonymous && f.Tag.Get("json") == "" {
				below = depth
			}
			fill(v.Field(i), below, append(enclosing, v.Type()))
		}
	case kind == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem(), depth, enclosing)
	case kind == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0), depth, enclosing)
	case kind == reflect.Map:
		element := reflect.New(v.Type().Elem()).Elem()
		fill(element, depth-1, enclosing)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(reflect.ValueOf("*").Convert(v.Type().Key()), element)
	case kind == reflect.String:
		v.SetString("text")
	case kind == reflect.Bool:
		v.SetBool(true)
	case v.CanInt(), v.CanUint(), v.CanFloat():
		v.Set(reflect.ValueOf(1).Convert(v.Type()))
	}
}
