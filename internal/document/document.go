// Package document reads the YAML and JSON files that people write. Every error is one short line
// that names the place. Time and memory grow in line with the input, which has limits.
package document

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"os"
	"strings"
	"unicode/utf16"
)

// The limits of every document. docs/guarantees.md states them.
const (
	maxSize = 64 << 20
	maxKeys = 1000
	// MaxName is for an ID, an address, a key and any other single value.
	MaxName = 4 << 10
	// maxText is for a tag's value and a message.
	maxText = 64 << 10
	// MaxItems is for a list, unless its reader gives another.
	MaxItems = 10_000
)

// A Kind of document has its own limits for YAML, whose parser builds all of it before any can be read.
type Kind struct {
	yamlSize, yamlValues int
	plain                bool // it has no anchors and no merges
}

// The kinds of document.
var (
	Request   = Kind{yamlSize: 1 << 20, yamlValues: 25_000, plain: true}
	File      = Kind{yamlSize: 16 << 20, yamlValues: 500_000}
	LargeFile = Kind{yamlSize: 32 << 20, yamlValues: 3_500_000}
)

// Load returns the text of a file in UTF-8, without a byte-order mark.
func Load(r io.Reader) ([]byte, error) {
	data, err := readAll(r)
	var order binary.ByteOrder
	switch {
	case err != nil:
		return nil, err
	case len(data) > maxSize:
		return nil, errors.New("the file is larger than 64 MiB")
	case bytes.HasPrefix(data, []byte{0xff, 0xfe}):
		order = binary.LittleEndian
	case bytes.HasPrefix(data, []byte{0xfe, 0xff}):
		order = binary.BigEndian
	default:
		return bytes.TrimPrefix(data, []byte("\ufeff")), nil
	}
	if len(data)%2 != 0 || len(data) > File.yamlSize {
		return nil, fmt.Errorf("the file is in UTF-16, and is cut short or larger than %d MiB", File.yamlSize>>20)
	}
	units := make([]uint16, len(data)/2-1)
	for i := range units {
		units[i] = order.Uint16(data[2+2*i:])
	}
	return []byte(string(utf16.Decode(units))), nil
}

// readAll reads up to a byte past the limit. A buffer that has to grow takes twice the size of a file.
func readAll(r io.Reader) ([]byte, error) {
	size := 0
	switch sized := r.(type) {
	case *bytes.Buffer:
		return sized.Next(maxSize + 1), nil
	case *os.File:
		if info, err := sized.Stat(); err == nil {
			size = int(min(info.Size(), maxSize))
		}
	}
	if size == 0 {
		return io.ReadAll(io.LimitReader(r, maxSize+1))
	}
	data := bytes.NewBuffer(make([]byte, 0, size+1+bytes.MinRead))
	_, err := data.ReadFrom(io.LimitReader(r, maxSize+1))
	return data.Bytes(), err
}

// Parse reads one document, in YAML or JSON.
func (k Kind) Parse(r io.Reader) (Value, error) {
	text, err := Load(r)
	if err != nil {
		return Value{}, err
	}
	return k.ParseText(text)
}

// ParseText is Parse for what Load has returned. The Value keeps the text.
func (k Kind) ParseText(text []byte) (Value, error) {
	if json.Valid(text) {
		return jsonRoot(text), nil
	}
	return k.parseYAML(text)
}

type shape uint8

const (
	absent shape = iota
	null
	single
	list
	mapping
)

// A Value is a part of the document that knows its place. The zero Value stands for one that is left out.
type Value struct {
	Line int
	Path string

	shape    shape
	text     string
	merges   bool            // it is YAML's key <<
	children iter.Seq[Value] // a mapping's are keys and values in turn
}

// Given reports whether v is from a document.
func (v Value) Given() bool { return v.shape != absent }

// IsList reports whether v is a list.
func (v Value) IsList() bool { return v.shape == list }

// Each reads the items of a list of up to MaxItems. Null is an empty one.
func (v Value) Each(read func(Value) error) error { return v.EachOf(MaxItems, read) }

// EachOf is Each with another limit.
func (v Value) EachOf(most int, read func(Value) error) error {
	if v.shape == null {
		return nil
	}
	if v.shape != list {
		return v.Errorf("expected a list, such as [a, b]")
	}
	n := 0
	for range v.children {
		n++
		if n > most {
			return v.Errorf("more than %d items", most)
		}
	}
	n = 0
	for item := range v.children {
		item.Path = fmt.Sprintf("%s[%d]", v.Path, n)
		if err := read(item); err != nil {
			return err
		}
		n++
	}
	return nil
}

// Errorf returns an error that begins with the place of v.
func (v Value) Errorf(format string, args ...any) error {
	place := fmt.Sprintf("line %d", v.Line)
	if v.Path != "" {
		place += ": " + v.Path
	}
	return errors.New(Shorten(place + ": " + fmt.Sprintf(format, args...)))
}

// Shorten cuts the middle out of a message that quotes a long text.
func Shorten(message string) string {
	const head, tail = 300, 600
	if len(message) <= head+tail {
		return message
	}
	return strings.ToValidUTF8(message[:head]+"…"+message[len(message)-tail:], "")
}
