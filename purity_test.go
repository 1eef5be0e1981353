package autopilot

import (
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// planning has the functions that go from values to values. So must all that they call.
var planning = []string{
	"deriveHealth", "listRisks", "listZones", "State.SafeToStop",
	"DefaultPromoter.NodeType", "DefaultPromoter.IsPotentialVoter", "DefaultPromoter.Propose", "proposer.propose",
	"reconcile", "planByHand", "proposer.holdsToShow", "Forecast",
}

// Planning may use these packages, and of any other only the names that follow. Package runtime tells only
// whether a short cut may be taken, and a test in internal/safety requires the same result without it.
var (
	purePackages = []string{"cmp", "errors", "fmt", "maps", "slices", "sort", "strings", "quorum", "version"}
	pureNames    = []string{"time.Time.", "time.Duration.", "call.Pace.Doubled", "Promoter.", "runtime.Callers", "runtime.Func"}
)

func TestPlanningIsPure(t *testing.T) {
	root := loadRoot(t)
	for _, name := range planning {
		assert.Empty(t, root.effectsOf(t, name), name)
	}

	// The check can fail, also for what is several calls away.
	effects := strings.Join(root.effectsOf(t, "leadership.pass"), "\n")
	for _, effect := range []string{"time.Now", "sync.Mutex.Lock", "Raft.LastIndex", "hclog.Logger.Info", "a channel"} {
		assert.Contains(t, effects, effect)
	}
}

// source is this package, parsed and type-checked.
type source struct {
	fileSet      *token.FileSet
	pkg          *types.Package
	info         *types.Info
	declarations map[string]ast.Node // of functions and variables, by nameOf
}

func loadRoot(t *testing.T) source {
	s := source{fileSet: token.NewFileSet(), declarations: map[string]ast.Node{}}
	s.info = &types.Info{Defs: map[*ast.Ident]types.Object{}, Uses: map[*ast.Ident]types.Object{}}
	paths, err := filepath.Glob("*.go")
	require.NoError(t, err)
	var files []*ast.File
	for _, path := range paths {
		if !strings.HasSuffix(path, "_test.go") {
			file, err := parser.ParseFile(s.fileSet, path, nil, 0)
			require.NoError(t, err)
			files = append(files, file)
		}
	}

	listed, err := exec.Command("go", "list", "-deps", "-export", "-f", "{{.ImportPath}}={{.Export}}", ".").Output()
	require.NoError(t, err)
	compiled := map[string]string{}
	for line := range strings.Lines(string(listed)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), "=")
		compiled[path] = file
	}
	open := func(path string) (io.ReadCloser, error) { return os.Open(compiled[path]) }
	s.pkg, err = (&types.Config{Importer: importer.ForCompiler(s.fileSet, "gc", open)}).Check("autopilot", s.fileSet, files, s.info)
	require.NoError(t, err)

	for _, file := range files {
		ast.Inspect(file, func(node ast.Node) bool {
			switch node := node.(type) {
			case *ast.FuncDecl:
				s.declarations[s.nameOf(s.info.Defs[node.Name])] = node
				return false
			case *ast.ValueSpec:
				for _, name := range node.Names {
					s.declarations[name.Name] = node
				}
			}
			return true
		})
	}
	return s
}

// nameOf returns a name such as "reconcile", "State.find" or "time.Time.Add".
func (s source) nameOf(object types.Object) string {
	name := object.Name()
	if f, ok := object.(*types.Func); ok && f.Signature().Recv() != nil {
		receiver := types.TypeString(f.Signature().Recv().Type(), func(*types.Package) string { return "" })
		name = strings.TrimPrefix(receiver, "*") + "." + name
	}
	if object.Pkg() != s.pkg {
		name = object.Pkg().Name() + "." + name
	}
	return name
}

// effectsOf follows the calls from one function, and returns each use of something that may not be pure.
func (s source) effectsOf(t *testing.T, function string) (effects []string) {
	require.Contains(t, s.declarations, function)
	reached := []string{function}
	for i := 0; i < len(reached); i++ {
		for node := range ast.Preorder(s.declarations[reached[i]]) {
			used := s.usedBy(node)
			switch {
			case used == "" || slices.Contains(reached, used):
			case s.declarations[used] != nil:
				reached = append(reached, used)
			case !isPure(used):
				effects = append(effects, s.fileSet.Position(node.Pos()).String()+": "+reached[i]+" uses "+used)
			}
		}
	}
	return effects
}

// usedBy names the function, global variable, goroutine or channel that a node uses, if it uses one.
func (s source) usedBy(node ast.Node) string {
	switch node := node.(type) {
	case *ast.GoStmt:
		return "a goroutine"
	case *ast.SendStmt, *ast.SelectStmt:
		return "a channel"
	case *ast.UnaryExpr:
		if node.Op == token.ARROW {
			return "a channel"
		}
	case *ast.Ident:
		switch object := s.info.Uses[node].(type) {
		case *types.Func:
			if object.Pkg() != nil { // error's method has none
				return s.nameOf(object)
			}
		case *types.Var:
			if object.Parent() == object.Pkg().Scope() {
				return s.nameOf(object)
			}
		}
	}
	return ""
}

func isPure(name string) bool {
	pkg, _, _ := strings.Cut(name, ".")
	return slices.Contains(purePackages, pkg) || slices.ContainsFunc(pureNames, func(p string) bool { return strings.HasPrefix(name, p) })
}
