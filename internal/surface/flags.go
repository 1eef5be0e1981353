package surface

import (
	"cmp"
	"encoding"
	"fmt"
	"reflect"
	"strings"
	"time"

	"github.com/alecthomas/kong"
)

// Name returns the words that call a command, such as "autopilot config get".
func Name(command *kong.Node) string {
	if command.Parent == nil {
		return command.Name
	}
	return Name(command.Parent) + " " + command.Name
}

// Command returns the facts of a command and of those below it: their arguments and their flags.
func Command(command *kong.Node) (facts []string) {
	add := func(format string, args ...any) {
		facts = append(facts, Name(command)+": "+fmt.Sprintf(format, args...))
	}
	var required []string
	for i, arg := range command.Positional {
		add("argument %d <%s> %s", i+1, arg.Name, describeValue(arg))
		if arg.Required {
			required = append(required, "<"+arg.Name+">")
		}
	}
	for _, f := range command.Flags {
		add("flag --%s %s", f.Name, describeValue(f.Value))
		if f.Required {
			required = append(required, "--"+f.Name)
		}
		if f.Short != 0 {
			add("flag --%s short -%c", f.Name, f.Short)
		}
		if f.Tag.Negatable != "" {
			add("flag --%s negatable", f.Name)
		}
		for kind, names := range map[string][]string{"alias": f.Aliases, "env": f.Envs} {
			for _, name := range names {
				add("flag --%s %s %s", f.Name, kind, name)
			}
		}
	}
	// On one line, as to require more is a break and no addition.
	add("command, requires %s", cmp.Or(strings.Join(sorted(required), " "), "nothing"))
	for _, alias := range command.Aliases {
		add("alias %s", alias)
	}
	for _, child := range command.Children {
		facts = append(facts, Command(child)...)
	}
	return facts
}

func describeValue(v *kong.Value) string {
	text := kindOf(v.Target.Type())
	if v.Flag != nil && v.IsSlice() && v.Tag.Sep != -1 {
		text += fmt.Sprintf(", split at %q", v.Tag.Sep)
	}
	if v.Enum != "" {
		text += ", one of " + v.Enum
	}
	if v.HasDefault {
		text += ", default " + v.Default
	}
	return text
}

// kindOf leaves out the names of Go types, which a user does not see.
func kindOf(t reflect.Type) string {
	switch {
	case t == reflect.TypeFor[time.Duration]():
		return "duration"
	case reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()):
		return "string"
	case t.Kind() == reflect.Pointer:
		return kindOf(t.Elem())
	case t.Kind() == reflect.Slice:
		return "list of " + kindOf(t.Elem())
	default:
		return t.Kind().String()
	}
}
