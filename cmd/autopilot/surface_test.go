package main

import (
	"slices"
	"testing"

	"github.com/alecthomas/kong"
	"github.com/stretchr/testify/assert"

	"github.com/autopilot/autopilot/internal/surface"
)

func TestSurface(t *testing.T) {
	const clusterfile = "github.com/autopilot/autopilot/clusterfile"
	source, root := surface.Load(t, "."), kong.Must(new(cli), kong.Name("autopilot")).Model.Node
	facts := slices.Concat(surface.Command(root), source.Environment("autopilot"))
	for _, command := range root.Leaves(false) {
		code, prefix := source.Func(command.Target.Type().Name()+".Run"), surface.Name(command)+": prints "
		printed := code.Encoded(prefix)
		if slices.Contains(code.Calls, clusterfile+".Marshal") {
			printed = append(printed, source.Import(clusterfile).Func("Marshal").JSON(prefix)...)
		}
		if slices.ContainsFunc(command.Flags, func(f *kong.Flag) bool { return f.Name == "json" }) {
			assert.NotEmpty(t, printed, "%s takes --json, and what it prints is not found; use writeJSON", surface.Name(command))
		}
		facts = append(facts, printed...)
	}
	surface.Check(t, facts)
}
