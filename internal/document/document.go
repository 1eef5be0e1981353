// Package document reads the YAML and JSON files that people write. Every error is one line that
// names the place.
package document

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

const maxSize = 64 << 20

// Parse reads one document, in YAML or JSON.
func Parse(r io.Reader) (Value, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxSize+1))
	if err != nil {
		return Value{}, err
	}
	if len(data) > maxSize {
		return Value{}, errors.New("the file is larger than 64 MiB")
	}
	if text := bytes.TrimPrefix(data, []byte("\ufeff")); json.Valid(text) {
		return newValue(readJSON(text), ""), nil
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && root == nil:
			return Value{}, errors.New("the file is empty")
		case errors.Is(err, io.EOF):
			return newValue(root, ""), checkAliases(root)
		case err != nil:
			return Value{}, syntaxError(err)
		case isNull(document.Content[0]):
		case root != nil:
			return Value{}, fmt.Errorf("line %d: a second document; the file must have one", document.Line)
		default:
			root = document.Content[0]
		}
	}
}

// checkAliases refuses a small file that stands for a huge one, or an endless one.
func checkAliases(root *yaml.Node) error {
	const most = 10_000_000
	added, anchors := 0, map[*yaml.Node]int{}
	var size func(n *yaml.Node) int
	size = func(n *yaml.Node) int {
		if n.Kind == yaml.AliasNode {
			total := cmp.Or(anchors[n.Alias], most+1) // it has no size yet if it holds this alias
			added = min(added+total, most+1)
			return total
		}
		total := 1
		for _, child := range n.Content {
			total = min(total+size(child), most+1)
		}
		if n.Anchor != "" {
			anchors[n] = total
		}
		return total
	}
	if size(root); added > most {
		return errors.New("the file's aliases stand for more than 10 million values")
	}
	return nil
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

// A Value is a node of the document that knows its place.
type Value struct {
	*yaml.Node
	Path string
}

func newValue(n *yaml.Node, path string) Value {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	return Value{n, path}
}

// Each reads the items of a list. Null is an empty one.
func (v Value) Each(read func(Value) error) error {
	if v.Kind != yaml.SequenceNode && !isNull(v.Node) {
		return v.Errorf("expected a list, such as [a, b]")
	}
	for i, n := range v.Content {
		if err := read(newValue(n, fmt.Sprintf("%s[%d]", v.Path, i))); err != nil {
			return err
		}
	}
	return nil
}

func (v Value) child(key string, n *yaml.Node) Value {
	return newValue(n, strings.TrimPrefix(v.Path+"."+key, "."))
}

// Errorf returns an error that begins with the place of v.
func (v Value) Errorf(format string, args ...any) error {
	place := fmt.Sprintf("line %d", v.Line)
	if v.Path != "" {
		place += ": " + v.Path
	}
	return fmt.Errorf("%s: %s", place, fmt.Sprintf(format, args...))
}

// entries returns the keys and values of a map, with its merge keys resolved.
func (v Value) entries() (map[string]yaml.Node, error) {
	if isNull(v.Node) {
		return nil, nil
	}
	if v.Kind != yaml.MappingNode {
		return nil, v.Errorf("expected keys and values")
	}
	// The library looks for repeated keys in quadratic time.
	const most = 1000
	if len(v.Content) > 2*most {
		return nil, v.Errorf("more than %d keys", most)
	}
	var entries map[string]yaml.Node
	err := v.Decode(&entries)
	if typeErr := new(yaml.TypeError); errors.As(err, &typeErr) {
		return nil, errors.New(typeErr.Errors[0])
	} else if err != nil {
		return nil, v.Errorf("%s", strings.TrimPrefix(err.Error(), "yaml: "))
	}
	return entries, nil
}

// A Field is a key that a map may have.
type Field struct {
	Key  string
	Read func(Value) error
}

// Key returns a Field.
func Key(key string, read func(Value) error) Field { return Field{key, read} }

// Fields reads a map in the order of the fields. A key set to null counts as left out; one
// with nothing after it may be a slip, and is read.
func (v Value) Fields(fields ...Field) error {
	entries, err := v.entries()
	if err != nil {
		return err
	}
	known := make([]string, len(fields))
	for i, f := range fields {
		known[i] = f.Key
	}
	for _, key := range slices.Sorted(maps.Keys(entries)) {
		if n := entries[key]; !slices.Contains(known, key) {
			return Value{v.keyNode(key, &n), v.Path}.Errorf("unknown key %q; the keys are %s", key, strings.Join(known, ", "))
		}
	}
	for _, f := range fields {
		if n, given := entries[f.Key]; given && (!isNull(&n) || n.Value == "") {
			if err := f.Read(v.child(f.Key, &n)); err != nil {
				return err
			}
		}
	}
	return nil
}

// keyNode returns where a key stands, or its value if the key was merged in.
func (v Value) keyNode(key string, merged *yaml.Node) *yaml.Node {
	for pair := range slices.Chunk(v.Content, 2) {
		if pair[0].Value == key {
			return pair[0]
		}
	}
	return merged
}
