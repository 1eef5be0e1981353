package clusterfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

const maxSize = 64 << 20

// parse reads one document, in YAML or JSON.
func parse(r io.Reader) (value, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxSize+1))
	if err != nil {
		return value{}, err
	}
	if len(data) > maxSize {
		return value{}, errors.New("the file is larger than 64 MiB")
	}
	if text := bytes.TrimPrefix(data, []byte("\ufeff")); json.Valid(text) {
		return newValue(readJSON(text), ""), nil
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && root == nil:
			return value{}, errors.New("the file is empty")
		case errors.Is(err, io.EOF):
			return newValue(root, ""), nil
		case err != nil:
			return value{}, syntaxError(err)
		case isNull(document.Content[0]):
		case root != nil:
			return value{}, fmt.Errorf("line %d: a second document; the file must have one", document.Line)
		default:
			root = document.Content[0]
		}
	}
}

// syntaxError explains the parser's words for the commonest slip.
func syntaxError(err error) error {
	text := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.Contains(text, "cannot start any token") {
		text += ", such as a tab used to indent, ` or @"
	}
	return fmt.Errorf("neither YAML nor JSON: %s", text)
}

func isNull(n *yaml.Node) bool { return n.ShortTag() == "!!null" }

// A value is a node of the document that knows its place.
type value struct {
	*yaml.Node
	path string
}

func newValue(n *yaml.Node, path string) value {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	return value{n, path}
}

func (v value) item(i int) value { return newValue(v.Content[i], fmt.Sprintf("%s[%d]", v.path, i)) }

func (v value) child(key string, n *yaml.Node) value {
	return newValue(n, strings.TrimPrefix(v.path+"."+key, "."))
}

func (v value) errorf(format string, args ...any) error {
	place := fmt.Sprintf("line %d", v.Line)
	if v.path != "" {
		place += ": " + v.path
	}
	return fmt.Errorf("%s: %s", place, fmt.Sprintf(format, args...))
}

// entries returns the keys and values of a map, with its merge keys resolved.
func (v value) entries() (map[string]yaml.Node, error) {
	if isNull(v.Node) {
		return nil, nil
	}
	if v.Kind != yaml.MappingNode {
		return nil, v.errorf("expected keys and values")
	}
	// The library looks for repeated keys in quadratic time.
	const most = 1000
	if len(v.Content) > 2*most {
		return nil, v.errorf("more than %d keys", most)
	}
	var entries map[string]yaml.Node
	err := v.Decode(&entries)
	if typeErr := new(yaml.TypeError); errors.As(err, &typeErr) {
		return nil, errors.New(typeErr.Errors[0])
	} else if err != nil {
		return nil, v.errorf("%s", strings.TrimPrefix(err.Error(), "yaml: "))
	}
	return entries, nil
}

// A field is a key that a map may have.
type field struct {
	key  string
	read func(value) error
}

// fields reads a map in the order of the fields. A key set to null counts as left out; one
// with nothing after it may be a slip, and is read.
func (v value) fields(fields ...field) error {
	entries, err := v.entries()
	if err != nil {
		return err
	}
	known := make([]string, len(fields))
	for i, f := range fields {
		known[i] = f.key
	}
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		if n := entries[key]; !slices.Contains(known, key) {
			return value{v.keyNode(key, &n), v.path}.errorf("unknown key %q; the keys are %s", key, strings.Join(known, ", "))
		}
	}
	for _, f := range fields {
		if n, given := entries[f.key]; given && (!isNull(&n) || n.Value == "") {
			if err := f.read(v.child(f.key, &n)); err != nil {
				return err
			}
		}
	}
	return nil
}

// keyNode returns where a key stands, or its value if the key was merged in.
func (v value) keyNode(key string, merged *yaml.Node) *yaml.Node {
	for pair := range slices.Chunk(v.Content, 2) {
		if pair[0].Value == key {
			return pair[0]
		}
	}
	return merged
}

// scalar reads the text of a value as it was typed, so that 007 and 1.10 stay what they are.
func scalar(read func(v value, text string) error) func(value) error {
	return func(v value) error {
		if v.Kind != yaml.ScalarNode {
			return v.errorf("expected a single value")
		}
		return read(v, strings.TrimSpace(v.Value))
	}
}

func text[T ~string](to *T) func(value) error {
	return scalar(func(v value, s string) error {
		if s == "" {
			return v.errorf("it is empty")
		}
		*to = T(s)
		return nil
	})
}

func optional(to *string) func(value) error {
	return scalar(func(v value, s string) error {
		if !isNull(v.Node) {
			*to = s
		}
		return nil
	})
}

func texts[T ~string](to *[]T) func(value) error {
	return func(v value) error {
		if v.Kind != yaml.SequenceNode && !isNull(v.Node) {
			return v.errorf("expected a list, such as [a, b]")
		}
		*to = nil
		for i := range v.Content {
			var item T
			if err := text(&item)(v.item(i)); err != nil {
				return err
			}
			*to = append(*to, item)
		}
		return nil
	}
}

func oneOf[T ~string](to *T, words ...T) func(value) error {
	return scalar(func(v value, s string) error {
		bare := strings.NewReplacer("-", "", "_", "", " ", "").Replace // raft itself prints "Nonvoter"
		for _, word := range words {
			if strings.EqualFold(bare(s), bare(string(word))) {
				*to = word
				return nil
			}
		}
		return v.errorf("%q is none of %s", s, words)
	})
}

func boolean(to *bool) func(value) error {
	return scalar(func(v value, s string) error {
		switch strings.ToLower(s) {
		case "true", "yes", "on":
			*to = true
		case "false", "no", "off":
			*to = false
		default:
			return v.errorf("%q is neither true nor false", s)
		}
		return nil
	})
}

func integer(to *int) func(value) error {
	return scalar(func(v value, s string) (err error) {
		if *to, err = strconv.Atoi(strings.TrimSuffix(s, ".0")); err != nil {
			return v.errorf("%q is no whole number", s)
		}
		return nil
	})
}

func natural(to *uint64) func(value) error {
	return scalar(func(v value, s string) (err error) {
		if *to, err = strconv.ParseUint(strings.TrimSuffix(s, ".0"), 10, 64); err != nil {
			return v.errorf("%q is no whole number of 0 or more", s)
		}
		return nil
	})
}

func duration(to *time.Duration) func(value) error {
	return scalar(func(v value, s string) (err error) {
		if *to, err = time.ParseDuration(s); err == nil && *to >= 0 {
			return nil
		}
		if _, notNumber := strconv.ParseFloat(s, 64); notNumber == nil {
			return v.errorf("the duration %s has no unit; write %[1]ss for seconds", s)
		}
		if err == nil {
			return v.errorf("the duration %s is negative", s)
		}
		return v.errorf("%q is no duration, such as 500ms, 30s, 5m or 1h30m", s)
	})
}

func tags(to *map[string]string) func(value) error {
	return func(v value) error {
		entries, err := v.entries()
		if err != nil {
			return err
		}
		*to = make(map[string]string, len(entries))
		for _, key := range slices.Sorted(maps.Keys(entries)) {
			n, tag := entries[key], ""
			if err := optional(&tag)(v.child(strconv.Quote(key), &n)); err != nil {
				return err
			}
			(*to)[key] = tag
		}
		return nil
	}
}
