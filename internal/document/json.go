package document

import (
	"bytes"
	"encoding/json"
	"unicode/utf8"
)

// A jsonCursor walks valid JSON and builds no tree, so that a file costs its own size and what is
// read from it. The YAML parser would also refuse some of what JSON writers produce, such as \/.
type jsonCursor struct {
	rest []byte
	line int
}

func jsonRoot(text []byte) Value {
	c := jsonCursor{text, 1}
	c.advance()
	if c.rest[0] == '{' || c.rest[0] == '[' {
		return c.container()
	}
	return c.next()
}

// advance moves to the next key or value, and reports whether the list or map has one.
func (c *jsonCursor) advance() bool {
	for i, b := range c.rest {
		if b == '\n' {
			c.line++
		} else if b > ' ' && b != ',' && b != ':' {
			c.rest = c.rest[i:]
			return b != ']' && b != '}'
		}
	}
	return false
}

// next returns the value at the cursor, and moves past it.
func (c *jsonCursor) next() Value {
	v, size := Value{Line: c.line, shape: single}, 0
	switch c.rest[0] {
	case '{', '[':
		v, size = c.container(), containerSize(c.rest)
		c.line += bytes.Count(c.rest[:size], []byte("\n"))
	case '"':
		size = stringSize(c.rest)
		v.text = unquote(c.rest[:size])
	default:
		size = bytes.IndexAny(c.rest, ",]} \t\r\n")
		if size < 0 {
			size = len(c.rest)
		}
		v.text = string(c.rest[:min(size, maxText+1)])
		if v.text == "null" {
			v.shape = null
		}
	}
	c.rest = c.rest[size:]
	return v
}

func (c *jsonCursor) container() Value {
	inside := jsonCursor{c.rest[1:], c.line}
	v := Value{Line: c.line, shape: list, children: func(yield func(Value) bool) {
		for c := inside; c.advance(); {
			if !yield(c.next()) {
				return
			}
		}
	}}
	if c.rest[0] == '{' {
		v.shape = mapping
	}
	return v
}

func containerSize(text []byte) int {
	for i, depth := 0, 0; ; i++ {
		switch text[i] {
		case '"':
			i += stringSize(text[i:]) - 1
		case '{', '[':
			depth++
		case '}', ']':
			depth--
			if depth == 0 {
				return i + 1
			}
		}
	}
}

func stringSize(text []byte) int {
	i := 1
	for ; text[i] != '"'; i++ {
		if text[i] == '\\' {
			i++
		}
	}
	return i + 1
}

// unquote returns the text of a string, or enough of it to be refused as too long.
func unquote(quoted []byte) string {
	const longestEscape = len(`\u0000`)
	switch inside := quoted[1 : len(quoted)-1]; {
	case len(inside) > longestEscape*maxText:
		return string(inside[:maxText+1])
	case bytes.IndexByte(inside, '\\') < 0 && utf8.Valid(inside):
		return string(inside)
	}
	var decoded string
	_ = json.Unmarshal(quoted, &decoded) // it is valid
	return decoded
}
