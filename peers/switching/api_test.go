package switching

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheExportedAPIsAreTheSame(t *testing.T) {
	want, got := exportedAPI(t, theirs), exportedAPI(t, ours)
	require.Contains(t, want, "Autopilot.AddServer")
	for name, declaration := range want {
		if !strings.HasPrefix(strings.TrimPrefix(name, "New"), "Mock") {
			assert.Equal(t, declaration, got[name], name)
		}
		delete(got, name)
	}
	assert.Equal(t, []string{"Autopilot.ConfigStore", "Autopilot.Core", "WithGivingWay", "WithMonitor", "WithStaleGrace"}, slices.Sorted(maps.Keys(got)), "what compat adds")
}

// exportedAPI describes each exported name of a package, from the compiler's export data.
func exportedAPI(t *testing.T, path string) map[string]string {
	export := strings.TrimSpace(goTool(t, "list", "-export", "-f={{.Export}}", path))
	pkg, err := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(export) }).Import(path)
	require.NoError(t, err)

	d := describer{pkg}
	api := map[string]string{"package": pkg.Name()}
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch o := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			api[name] = fmt.Sprintf("const %s = %s", d.describe(o.Type()), o.Val().ExactString())
		case *types.TypeName:
			api[name] = "type " + d.describe(o.Type().Underlying())
			for m := range types.NewMethodSet(types.NewPointer(o.Type())).Methods() {
				if f := m.Obj(); f.Exported() {
					onValue := types.NewMethodSet(o.Type()).Lookup(pkg, f.Name()) != nil
					api[name+"."+f.Name()] = fmt.Sprintf("%s, on a value: %t", d.describe(f.Type()), onValue)
				}
			}
		default:
			api[name] = fmt.Sprintf("%T %s", o, d.describe(o.Type()))
		}
	}
	return api
}

type describer struct{ pkg *types.Package }

// describe leaves out what no caller depends on: the names of parameters, unexported fields, and
// how the empty interface is spelt.
func (d describer) describe(t types.Type) string {
	var parts []string
	switch t := types.Unalias(t).(type) {
	case *types.Struct:
		for i := range t.NumFields() {
			if f := t.Field(i); f.Exported() {
				parts = append(parts, fmt.Sprintf("%s %s %q embedded=%t", f.Name(), d.describe(f.Type()), t.Tag(i), f.Embedded()))
			}
		}
		return fmt.Sprintf("struct%q", parts)
	case *types.Interface:
		for m := range t.Methods() {
			parts = append(parts, m.Name()+" "+d.describe(m.Type()))
		}
		return fmt.Sprintf("interface%q", parts)
	case *types.Signature:
		return fmt.Sprintf("func%s %s variadic=%t", d.describe(t.Params()), d.describe(t.Results()), t.Variadic())
	case *types.Tuple:
		for v := range t.Variables() {
			parts = append(parts, d.describe(v.Type()))
		}
		return "(" + strings.Join(parts, ", ") + ")"
	default:
		return types.TypeString(t, types.RelativeTo(d.pkg))
	}
}
