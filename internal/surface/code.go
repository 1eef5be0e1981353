package surface

import (
	"go/ast"
	"go/token"
	"go/types"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Code is what some code does, with all the functions of its own package that it can reach.
type Code struct {
	// Strings are its constants, to try on a real handler where names are looked up in a table.
	Strings []string
	// Query has the names that it looks up in a url.Values.
	Query []string
	// Calls has the full names of the functions that it calls.
	Calls []string

	pkg     *Package
	values  []value
	objects map[types.Type]*types.Struct // what the maps that are written out with their keys amount to
}

// A value is one that is turned into JSON.
type value struct {
	typ types.Type
	scope
	streamed bool // by an Encoder, and not into bytes
}

// A scope tells how the walk has come to a function.
type scope struct {
	stack    []*types.Func
	typeArgs map[*types.TypeParam]types.Type
}

// refusing reports whether the way leads through a function whose name begins with "refuse".
func (s scope) refusing() bool {
	return slices.ContainsFunc(s.stack, func(f *types.Func) bool { return strings.HasPrefix(f.Name(), "refuse") })
}

func (p *Package) reach(roots ...ast.Node) *Code {
	c := &Code{pkg: p, objects: map[types.Type]*types.Struct{}}
	for _, root := range roots {
		c.walk(root, scope{typeArgs: map[*types.TypeParam]types.Type{}})
	}
	c.Strings, c.Query, c.Calls = sorted(c.Strings), sorted(c.Query), sorted(c.Calls)
	return c
}

func (c *Code) walk(root ast.Node, s scope) {
	for n := range ast.Preorder(root) {
		if e, ok := n.(ast.Expr); ok {
			if text, ok := c.pkg.text(e); ok {
				c.Strings = append(c.Strings, text)
			}
		}
		switch n := n.(type) {
		case *ast.Ident:
			c.follow(n, s)
		case *ast.CallExpr:
			c.noteCall(n, s)
		case *ast.CompositeLit:
			c.noteMap(n)
		case *ast.IndexExpr:
			if types.TypeString(c.pkg.info.TypeOf(n.X), nil) == "net/url.Values" {
				c.noteQuery(n.Index)
			}
		}
	}
}

// follow walks the function that a name stands for, whether it is called or passed on.
func (c *Code) follow(name *ast.Ident, s scope) {
	f, ok := c.pkg.info.Uses[name].(*types.Func)
	if !ok || c.pkg.funcs[f.Origin()] == nil || slices.Contains(s.stack, f.Origin()) {
		return
	}
	f = f.Origin()
	s = scope{append(slices.Clip(s.stack), f), maps.Clone(s.typeArgs)}
	for param := range f.Signature().TypeParams().TypeParams() {
		s.typeArgs[param] = c.pkg.info.Instances[name].TypeArgs.At(param.Index())
	}
	c.walk(c.pkg.funcs[f].Body, s)
}

func (c *Code) noteCall(call *ast.CallExpr, s scope) {
	callee := c.pkg.callee(call)
	c.Calls = append(c.Calls, callee)
	switch callee {
	case "(net/url.Values).Get", "(net/url.Values).Has", "(*net/http.Request).FormValue":
		c.noteQuery(call.Args[0])
	case "(*encoding/json.Encoder).Encode":
		c.values = append(c.values, value{c.pkg.info.TypeOf(call.Args[0]), s, true})
	case "encoding/json.Marshal", "encoding/json.MarshalIndent":
		c.values = append(c.values, value{c.pkg.info.TypeOf(call.Args[0]), s, false})
	}
}

func (c *Code) noteQuery(name ast.Expr) {
	if text, ok := c.pkg.text(name); ok {
		c.Query = append(c.Query, text)
	}
}

// noteMap takes the keys of a literal such as map[string]T{"data": data} for fields. The type of
// each such literal is a value of its own, by which it is known again.
func (c *Code) noteMap(literal *ast.CompositeLit) {
	m, ok := c.pkg.info.TypeOf(literal).(*types.Map)
	if !ok || len(literal.Elts) == 0 {
		return
	}
	var fields []*types.Var
	var tags []string
	for i, element := range literal.Elts {
		pair := element.(*ast.KeyValueExpr)
		key, ok := c.pkg.text(pair.Key)
		if !ok {
			return
		}
		fields = append(fields, types.NewField(token.NoPos, nil, "F"+strconv.Itoa(i), c.pkg.info.TypeOf(pair.Value), false))
		tags = append(tags, "json:"+strconv.Quote(key))
	}
	c.objects[m] = types.NewStruct(fields, tags)
}

// Replies returns the fields of the JSON that a handler sends, and of that with which it refuses.
func (c *Code) Replies(route string) []string {
	return slices.Concat(
		c.describe(route+": reply ", func(v value) bool { return !v.refusing() }),
		c.describe(route+": refusal ", value.refusing))
}

// Encoded returns the fields of what the code writes with a json.Encoder.
func (c *Code) Encoded(prefix string) []string {
	return c.describe(prefix, func(v value) bool { return v.streamed })
}

// JSON returns the fields of all that the code turns into JSON.
func (c *Code) JSON(prefix string) []string {
	return c.describe(prefix, func(value) bool { return true })
}

// describe marks a field that only some of the values have. Otherwise one branch could start to
// send another type, and that would pass for an addition.
func (c *Code) describe(prefix string, wanted func(value) bool) (facts []string) {
	counts, all := map[string]int{}, 0
	for _, v := range c.values {
		if wanted(v) {
			all++
			for _, field := range (shape{code: c, typeArgs: v.typeArgs}).of("$", v.typ, "") {
				counts[field]++
			}
		}
	}
	for field, n := range counts {
		if n < all {
			field += ", in some cases"
		}
		facts = append(facts, prefix+field)
	}
	return sorted(facts)
}
