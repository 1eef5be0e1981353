package surface

import (
	"cmp"
	"go/types"
	"reflect"
	"slices"
	"strings"

	"github.com/stretchr/testify/require"
)

// A shape tells what encoding/json makes of a type, in lines such as "$.servers[].id string".
type shape struct {
	code     *Code
	typeArgs map[*types.TypeParam]types.Type
	within   []types.Type
}

func (s shape) of(path string, t types.Type, note string) []string {
	line := func(kind string) []string { return []string{path + " " + kind + note} }
	t = types.Unalias(t)
	if slices.Contains(s.within, t) {
		return line("as an enclosing value")
	}
	s.within = append(slices.Clip(s.within), t)
	if param, ok := t.(*types.TypeParam); ok && s.typeArgs[param] != nil {
		return s.of(path, s.typeArgs[param], note)
	}
	if pointer, ok := t.(*types.Pointer); ok {
		return s.of(path, pointer.Elem(), note)
	}
	if object := s.code.objects[t]; object != nil {
		t = object
	}
	switch marshal := method(t, "MarshalJSON"); {
	case t.String() == "time.Time":
		return line("string (time)")
	case marshal != nil:
		return s.marshalled(path, marshal, note)
	case method(t, "MarshalText") != nil:
		return line("string")
	}
	switch t := t.Underlying().(type) {
	case *types.Basic:
		return line(basicKind(t))
	case *types.Map:
		return append(line("object"), s.of(path+".*", t.Elem(), "")...)
	case *types.Array:
		return append(line("array"), s.of(path+"[]", t.Elem(), "")...)
	case *types.Slice:
		if types.Identical(t.Elem(), types.Typ[types.Byte]) {
			return line("string (base64)")
		}
		return append(line("array"), s.of(path+"[]", t.Elem(), "")...)
	case *types.Struct:
		lines := line("object")
		for _, f := range visible(fieldsOf(t, 0)) {
			lines = append(lines, s.of(path+"."+f.name, f.typ, f.note)...)
		}
		return lines
	}
	s.code.pkg.t.Fatalf("%s is of the type %s, whose JSON cannot be recorded; give it a concrete type", path, t)
	return nil
}

// marshalled describes a type by the value that its MarshalJSON passes on.
func (s shape) marshalled(path string, marshal *types.Func, note string) []string {
	receiver := marshal.Signature().Recv().Type()
	if pointer, ok := receiver.(*types.Pointer); ok {
		receiver = pointer.Elem()
	}
	p := s.code.pkg
	require.True(p.t, p.listed[marshal.Pkg().Path()].Module.Main, "%s: the JSON of %s is not known", path, receiver)
	s.code = p.Import(marshal.Pkg().Path()).Func(receiver.(*types.Named).Obj().Name() + ".MarshalJSON")
	require.Len(p.t, s.code.values, 1, "%s: %s must marshal one value, so that it can be recorded", path, marshal.FullName())
	s.typeArgs = s.code.values[0].typeArgs
	return s.of(path, s.code.values[0].typ, note)
}

func method(t types.Type, name string) *types.Func {
	object, _, _ := types.LookupFieldOrMethod(t, true, nil, name)
	f, _ := object.(*types.Func)
	return f
}

func basicKind(t *types.Basic) string {
	switch info := t.Info(); {
	case info&types.IsBoolean != 0:
		return "boolean"
	case info&types.IsInteger != 0:
		return "integer"
	case info&types.IsFloat != 0:
		return "number"
	default:
		return "string"
	}
}

type field struct {
	name, note string
	typ        types.Type
	depth      int
	tagged     bool
}

// fieldsOf includes those of embedded structs.
func fieldsOf(t *types.Struct, depth int) (fields []field) {
	for i := range t.NumFields() {
		f, tag := t.Field(i), reflect.StructTag(t.Tag(i)).Get("json")
		options := strings.Split(tag, ",")
		under, note := f.Type().Underlying(), ""
		if pointer, ok := under.(*types.Pointer); ok {
			under = pointer.Elem().Underlying()
		}
		if slices.Contains(options[1:], "string") {
			note += ", quoted"
		}
		if slices.Contains(options[1:], "omitempty") || slices.Contains(options[1:], "omitzero") {
			note += ", optional"
		}
		switch inner, isStruct := under.(*types.Struct); {
		case tag == "-":
		case f.Embedded() && isStruct && options[0] == "":
			fields = append(fields, fieldsOf(inner, depth+1)...)
		case f.Exported() || f.Embedded() && isStruct:
			fields = append(fields, field{cmp.Or(options[0], f.Name()), note, f.Type(), depth, options[0] != ""})
		}
	}
	return fields
}

// visible applies encoding/json's rule for fields of one name: the least deep wins, then the one
// with a tag, and in a tie none is written.
func visible(fields []field) (winners []field) {
	for i, f := range fields {
		beats := func(other field) bool {
			return other.name == f.name && (other.depth < f.depth || other.depth == f.depth && (other.tagged || !f.tagged))
		}
		if !slices.ContainsFunc(fields[:i], beats) && !slices.ContainsFunc(fields[i+1:], beats) {
			winners = append(winners, f)
		}
	}
	return winners
}
