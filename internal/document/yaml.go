package document

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
)

func (k Kind) parseYAML(text []byte) (Value, error) {
	if err := k.checkYAMLText(text); err != nil {
		return Value{}, err
	}
	var root *yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && root == nil:
			return Value{}, errors.New("the file is empty")
		case errors.Is(err, io.EOF):
			a := aliases{plain: k.plain, anchors: map[*yaml.Node]extent{}}
			_, err := a.measure(root)
			return yamlValue(root), err
		case err != nil:
			return Value{}, syntaxError(err)
		case document.Content[0].ShortTag() == "!!null":
		case root != nil:
			return Value{}, fmt.Errorf("line %d: a second document; the file must have one", document.Line)
		default:
			root = document.Content[0]
		}
	}
}

// checkYAMLText refuses what would cost the parser too much, which cannot be stopped once it runs.
func (k Kind) checkYAMLText(text []byte) error {
	switch {
	case len(text) > k.yamlSize:
		return fmt.Errorf("it is not JSON, and YAML may have up to %d MiB", k.yamlSize>>20)
	case countValues(text) > k.yamlValues:
		return fmt.Errorf("it is not JSON, and YAML may have up to %d keys and values", k.yamlValues)
	case bytes.HasPrefix(text, []byte{0xff, 0xfe}), bytes.HasPrefix(text, []byte{0xfe, 0xff}): // the parser would decode it, past these checks
		return errors.New("it is not in UTF-8")
	}
	// The parser copies the prefix of a %TAG into every value that names it.
	for rest, found := text, true; found; {
		var before []byte
		before, rest, found = bytes.Cut(rest, []byte("%TAG"))
		if found && (len(before) == 0 || endsLine(before[len(before)-1])) {
			return errors.New("YAML's %TAG is not supported; leave it out")
		}
	}
	return nil
}

// endsLine is also true of the last byte of a line break beyond ASCII, and of a byte-order mark.
func endsLine(b byte) bool { return b == '\n' || b == '\r' || b >= 0x80 }

// countValues estimates the keys, values and comments of YAML from the marks that begin them. It
// counts marks in quotes too, and is never short by more than a third.
func countValues(text []byte) (n int) {
	inEntry := false // a key and its value are counted already
	for i, b := range text {
		switch b {
		case ',', '{', '[':
			n, inEntry = n+2, true
		case '#':
			n++
		case '-', ':', '?':
			if i+1 < len(text) && text[i+1] > ' ' && text[i+1] < 0x80 {
				continue // it is part of a word
			}
			if b == '-' {
				n++
			} else if !inEntry {
				n += 2
			}
			inEntry = false
		}
	}
	return n
}

// An extent is what a node stands for, with its aliases written out.
type extent struct{ values, bytes int }

func (e extent) plus(o extent) extent { return extent{e.values + o.values, e.bytes + o.bytes} }

// aliases refuses a small file that stands for a huge one, or an endless one.
type aliases struct {
	plain   bool
	anchors map[*yaml.Node]extent
	added   extent
}

func (a *aliases) measure(n *yaml.Node) (extent, error) {
	if a.plain && (n.Anchor != "" || n.Kind == yaml.AliasNode || n.ShortTag() == "!!merge") {
		return extent{}, fmt.Errorf("line %d: a request may have no YAML anchor, alias or merge; write the values out", n.Line)
	}
	if n.Kind == yaml.AliasNode {
		e, measured := a.anchors[n.Alias] // it is not yet if it holds this alias
		a.added = a.added.plus(e)
		if !measured || a.added.values > 1_000_000 || a.added.bytes > 16<<20 {
			return extent{}, errors.New("the file's aliases stand for more than a million values or 16 MiB")
		}
		return e, nil
	}
	total := extent{1, len(n.Value)}
	for _, child := range n.Content {
		e, err := a.measure(child)
		if err != nil {
			return extent{}, err
		}
		total = total.plus(e)
	}
	if n.Anchor != "" {
		a.anchors[n] = total
	}
	return total, nil
}

// syntaxError explains the parser's words for the commonest slip.
func syntaxError(err error) error {
	text := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.Contains(text, "cannot start any token") {
		text += ", such as a tab used to indent, ` or @"
	}
	return fmt.Errorf("neither YAML nor JSON: %s", Shorten(text))
}

func yamlValue(n *yaml.Node) Value {
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	v := Value{Line: n.Line, shape: list}
	switch tag := n.ShortTag(); {
	case n.Kind == yaml.MappingNode:
		v.shape = mapping
	case n.Kind == yaml.SequenceNode:
	case tag == "!!null":
		return Value{Line: n.Line, shape: null, text: n.Value}
	default:
		return Value{Line: n.Line, shape: single, text: n.Value, merges: tag == "!!merge"}
	}
	v.children = func(yield func(Value) bool) {
		for _, child := range n.Content {
			if !yield(yamlValue(child)) {
				return
			}
		}
	}
	return v
}
