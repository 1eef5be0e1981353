package document

import (
	"slices"
	"strconv"
	"strings"
)

type entry struct{ key, value Value }

// entries returns the keys and values of a map, with its merge keys resolved, sorted by key.
func (v Value) entries() ([]entry, error) {
	if v.shape == null {
		return nil, nil
	}
	all, err := v.appendEntries(nil)
	slices.SortStableFunc(all, func(a, b entry) int { return strings.Compare(a.key.text, b.key.text) })
	return slices.CompactFunc(all, func(a, b entry) bool { return a.key.text == b.key.text }), err
}

// appendEntries adds the entries of a map, and then those that it merges, over which they win.
func (v Value) appendEntries(all []entry) (_ []entry, err error) {
	if v.shape != mapping {
		return nil, v.Errorf("expected keys and values")
	}
	var key, merged Value
	lines := map[string]int{}
	for child := range v.children {
		child.Path = v.Path
		if key.Given() {
			if key.merges {
				merged = child
			} else {
				all = append(all, entry{key, child})
			}
			key = Value{}
			continue
		}
		switch first, twice := lines[child.text]; {
		case child.shape != single && child.shape != null:
			return nil, child.Errorf("a key must be a single value")
		case len(child.text) > MaxName:
			return nil, child.Errorf("a key is longer than %d KiB", MaxName>>10)
		case twice:
			return nil, Value{Line: child.Line}.Errorf("mapping key %q already defined at line %d", child.text, first)
		case len(lines) == maxKeys:
			return nil, v.Errorf("more than %d keys", maxKeys)
		}
		key, lines[child.text] = child, child.Line
	}
	switch merged.shape {
	case absent:
		return all, nil
	case list:
		for one := range merged.children {
			one.Path = v.Path
			all, err = one.appendEntries(all)
			if err != nil {
				return nil, err
			}
		}
		return all, nil
	default:
		return merged.appendEntries(all)
	}
}

func (v Value) under(key string) Value {
	v.Path = strings.TrimPrefix(v.Path+"."+key, ".")
	return v
}

// Pairs reads a map whose keys are the user's own, in the order of the keys.
func (v Value) Pairs(read func(key string, v Value) error) error {
	entries, err := v.entries()
	if err != nil {
		return err
	}
	for _, e := range entries {
		if err := read(e.key.text, e.value.under(strconv.Quote(e.key.text))); err != nil {
			return err
		}
	}
	return nil
}

// A Field is a key that a map may have.
type Field struct {
	Key  string
	Read func(Value) error
	// aliasOf is the Key of the Field for which this is another name. A map may have only one of the two.
	aliasOf string
}

// Key returns a Field.
func Key(key string, read func(Value) error) Field { return Field{Key: key, Read: read} }

// AliasOf returns f as another name for a key.
func (f Field) AliasOf(key string) Field {
	f.aliasOf = key
	return f
}

// Fields reads a map in the order of the fields. A key set to null counts as left out; one
// with nothing after it may be a slip, and is read.
func (v Value) Fields(fields ...Field) error {
	return v.read(fields, func(a, b string) bool { return a == b }, true)
}

// Settings is Fields for keys in any spelling, such as min_quorum, min-quorum or MinQuorum.
func (v Value) Settings(fields ...Field) error { return v.read(fields, sameWord, true) }

// SomeSettings is Settings for what another program prints, which may have further keys.
func (v Value) SomeSettings(fields ...Field) error { return v.read(fields, sameWord, false) }

var withoutBreaks = strings.NewReplacer("-", "", "_", "", " ", "")

func sameWord(a, b string) bool {
	return strings.EqualFold(withoutBreaks.Replace(a), withoutBreaks.Replace(b))
}

func (v Value) read(fields []Field, same func(a, b string) bool, strict bool) error {
	entries, err := v.entries()
	if err != nil {
		return err
	}
	type match struct {
		entry
		read func(Value) error
	}
	matches := map[int]match{}
	for _, e := range entries {
		i := slices.IndexFunc(fields, func(f Field) bool { return same(f.Key, e.key.text) })
		if i < 0 && strict {
			return e.key.Errorf("unknown key %q; the keys are %s", e.key.text, keysOf(fields))
		} else if i < 0 {
			continue
		}
		field := fields[i]
		if field.aliasOf != "" {
			i = slices.IndexFunc(fields, func(f Field) bool { return f.Key == field.aliasOf })
		}
		if first, twice := matches[i]; twice {
			return e.key.Errorf("%q and %q are one setting; give only one", first.key.text, e.key.text)
		}
		matches[i] = match{e, field.Read}
	}
	for i := range fields {
		if m, given := matches[i]; given && (m.value.shape != null || m.value.text == "") {
			if err := m.read(m.value.under(m.key.text)); err != nil {
				return err
			}
		}
	}
	return nil
}

func keysOf(fields []Field) string {
	var keys []string
	for _, f := range fields {
		if f.aliasOf == "" {
			keys = append(keys, f.Key)
		}
	}
	return strings.Join(keys, ", ")
}
