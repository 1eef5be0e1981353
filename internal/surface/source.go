package surface

import (
	"bytes"
	"encoding/json"
	"go/ast"
	"go/constant"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/internal/testkit/racy"
)

// A Package is type-checked source, without its tests. Source shows what no sample of replies
// would: every branch of a handler, and the fields that are left out when empty.
type Package struct {
	*loader
	files []*ast.File
	types *types.Package
	info  *types.Info
	funcs map[*types.Func]*ast.FuncDecl
}

type loader struct {
	t        *testing.T
	fset     *token.FileSet
	listed   map[string]listing
	imports  types.Importer
	packages map[string]*Package
}

// A listing is what go list tells of a package.
type listing struct {
	ImportPath, Dir, Export string
	GoFiles                 []string
	Module                  struct{ Main bool }
}

// Load reads the package in a folder.
func Load(t *testing.T, dir string) *Package {
	t.Helper()
	// With the test's own flags, everything is in the build cache already.
	race := "-race=" + strconv.FormatBool(racy.Detector)
	cmd := exec.CommandContext(t.Context(), "go", "list", race, "-export", "-deps", "-json=ImportPath,Dir,Export,GoFiles,Module", dir)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())

	l := &loader{t: t, fset: token.NewFileSet(), listed: map[string]listing{}, packages: map[string]*Package{}}
	l.imports = importer.ForCompiler(l.fset, "gc", func(path string) (io.ReadCloser, error) { return os.Open(l.listed[path].Export) })
	var last string // a package comes after its dependencies
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p listing
		require.NoError(t, decoder.Decode(&p))
		l.listed[p.ImportPath], last = p, p.ImportPath
	}
	return l.Import(last)
}

// Import reads one of the packages that the loaded one depends on.
func (l *loader) Import(path string) *Package {
	if p := l.packages[path]; p != nil {
		return p
	}
	require.NotEmpty(l.t, l.listed[path].GoFiles, "%s is not imported", path)
	p := &Package{loader: l, funcs: map[*types.Func]*ast.FuncDecl{}, info: &types.Info{
		Types: map[ast.Expr]types.TypeAndValue{}, Instances: map[*ast.Ident]types.Instance{},
		Defs: map[*ast.Ident]types.Object{}, Uses: map[*ast.Ident]types.Object{},
	}}
	for _, name := range l.listed[path].GoFiles {
		file, err := parser.ParseFile(l.fset, filepath.Join(l.listed[path].Dir, name), nil, parser.SkipObjectResolution)
		require.NoError(l.t, err)
		p.files = append(p.files, file)
	}
	var err error
	p.types, err = (&types.Config{Importer: l.imports}).Check(path, l.fset, p.files, p.info)
	require.NoError(l.t, err)
	for _, file := range p.files {
		for _, decl := range file.Decls {
			if f, ok := decl.(*ast.FuncDecl); ok {
				p.funcs[p.info.Defs[f.Name].(*types.Func)] = f
			}
		}
	}
	l.packages[path] = p
	return p
}

// Func returns the code of a function, or of a method named as in "server.routes".
func (p *Package) Func(name string) *Code {
	name, method, isMethod := strings.Cut(name, ".")
	object := p.types.Scope().Lookup(name)
	if object != nil && isMethod {
		object, _, _ = types.LookupFieldOrMethod(object.Type(), true, p.types, method)
	}
	f, _ := object.(*types.Func)
	require.NotNil(p.t, p.funcs[f], "%s has no function %s %s", p.types.Path(), name, method)
	return p.reach(p.funcs[f].Body)
}

// Environment returns a fact for each variable that the package reads by itself.
func (p *Package) Environment(subject string) (facts []string) {
	for _, file := range p.files {
		for n := range ast.Preorder(file) {
			if call, ok := n.(*ast.CallExpr); ok && (p.callee(call) == "os.Getenv" || p.callee(call) == "os.LookupEnv") {
				facts = append(facts, subject+": env "+p.mustText(call.Args[0]))
			}
		}
	}
	return facts
}

// A Reference is one use of a name.
type Reference struct {
	At     token.Position
	Object types.Object
	// DeclaredIn is the file that declares it, or empty if another package does.
	DeclaredIn string
}

// References returns every use of a name in the package.
func (p *Package) References() (references []Reference) {
	for name, object := range p.info.Uses {
		r := Reference{At: p.fset.Position(name.Pos()), Object: object}
		if object.Pkg() == p.types {
			r.DeclaredIn = p.fset.Position(object.Pos()).Filename
		}
		references = append(references, r)
	}
	return references
}

// callee returns a name such as "os.Getenv" or "(net/url.Values).Get".
func (p *Package) callee(call *ast.CallExpr) string {
	name, _ := call.Fun.(*ast.Ident)
	if selector, ok := call.Fun.(*ast.SelectorExpr); ok {
		name = selector.Sel
	}
	if f, ok := p.info.Uses[name].(*types.Func); ok {
		return f.FullName()
	}
	return ""
}

// text returns the value of a constant string.
func (p *Package) text(e ast.Expr) (string, bool) {
	if value := p.info.Types[e].Value; value != nil && value.Kind() == constant.String {
		return constant.StringVal(value), true
	}
	return "", false
}

func (p *Package) mustText(e ast.Expr) string {
	text, ok := p.text(e)
	require.True(p.t, ok, "%s: %s must be a constant, so that it can be recorded", p.fset.Position(e.Pos()), types.ExprString(e))
	return text
}
