package surface

import (
	"go/ast"
	"slices"
	"strings"
)

// Methods are those with which to try a path.
var Methods = []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"}

// Routes returns the code behind each pattern that the package gives to a ServeMux, directly or as
// the first argument of one of the wrappers, which are given by their full names. A pattern must be
// a constant, or come from the keys of a map literal that a loop goes through, less any "?…".
// Anything else fails the test, so that no route goes unrecorded.
func (p *Package) Routes(wrappers ...string) map[string]*Code {
	adders := append([]string{"(*net/http.ServeMux).Handle", "(*net/http.ServeMux).HandleFunc"}, wrappers...)
	routes := map[string]*Code{}
	for _, file := range p.files {
		ast.PreorderStack(file, nil, func(n ast.Node, parents []ast.Node) bool {
			call, ok := n.(*ast.CallExpr)
			if !ok || !slices.Contains(adders, p.callee(call)) {
				return true
			}
			_, constant := p.text(call.Args[0])
			switch loop, table := tableIn(parents); {
			case !constant && p.within(parents, wrappers):
			case !constant && table != nil:
				for _, element := range table.Elts {
					pair := element.(*ast.KeyValueExpr)
					pattern, _, _ := strings.Cut(p.mustText(pair.Key), "?")
					routes[pattern] = p.reach(pair.Value, loop.Body)
				}
			default:
				routes[p.mustText(call.Args[0])] = p.reach(call)
			}
			return true
		})
	}
	return routes
}

// within reports whether one of the nodes declares one of the functions.
func (p *Package) within(nodes []ast.Node, names []string) bool {
	for f, decl := range p.funcs {
		if slices.Contains(names, f.FullName()) && slices.Contains(nodes, ast.Node(decl)) {
			return true
		}
	}
	return false
}

// tableIn returns the innermost loop among some nested nodes, if it goes through a map literal.
func tableIn(nodes []ast.Node) (*ast.RangeStmt, *ast.CompositeLit) {
	for _, n := range slices.Backward(nodes) {
		if loop, ok := n.(*ast.RangeStmt); ok {
			if table, ok := loop.X.(*ast.CompositeLit); ok {
				if _, ok := table.Type.(*ast.MapType); ok {
					return loop, table
				}
			}
			break
		}
	}
	return nil, nil
}
