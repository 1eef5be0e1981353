package main

import (
	"context"
	"embed"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/hashicorp/raft"
)

//go:embed completion
var scripts embed.FS

type completionCommand struct {
	Shell string `arg:"" enum:"bash,zsh,fish" help:"bash, zsh or fish."`
}

func (c completionCommand) Run(e *env) error {
	script, err := scripts.ReadFile("completion/" + c.Shell)
	if err == nil {
		_, err = e.out.Write(script)
	}
	return err
}

// completeCommand is what those scripts call. It prints what the last word may become, one a line, or
// answers no where a file is wanted, which the shell completes better.
type completeCommand struct {
	Words []string `arg:"" optional:"" sep:"none"`
}

func (c completeCommand) Run(e *env, k *kong.Context) error {
	at := locate(k.Model.Node, c.Words)
	var offers []string
	switch v := at.value; {
	case v == nil:
		offers = at.names()
	case v.Name == "file" || v.Flag != nil && v.Flag.PlaceHolder == "FILE":
		return errNo
	case v.Enum != "":
		offers = v.EnumSlice()
	case v.Target.Type() == reflect.TypeFor[[]raft.ServerID]():
		i := strings.LastIndex(at.word, ",") + 1
		named := strings.Split(at.word[:i], ",")
		at.before, at.word = at.before+at.word[:i], at.word[i:]
		offers = slices.DeleteFunc(serverIDs(e.ctx, at.remote), func(id string) bool { return slices.Contains(named, id) })
	case v.Name == "id":
		offers = serverIDs(e.ctx, at.remote)
	}
	for _, offer := range offers {
		if strings.HasPrefix(offer, at.word) && offer == escape(offer) {
			if err := e.say("%s%s", at.before, offer); err != nil {
				return err
			}
		}
	}
	return nil
}

// A cursor is the place of the last word in the grammar.
type cursor struct {
	command      *kong.Node
	value        *kong.Value // that the word is for, or nil for the name of a command or of a flag
	before, word string      // as in "--stop=" and "n"
	remote       []string    // the flags that lead to the cluster
}

func locate(root *kong.Node, words []string) cursor {
	at, arguments := cursor{command: root}, 0
	var open *kong.Flag // its value is the next word
	for i, word := range words {
		word = strings.NewReplacer(`"`, "", "'", "").Replace(word) // bash leaves them in
		flag, isName := open, open == nil && strings.HasPrefix(word, "-")
		at.before, at.word, at.value, open = "", word, nil, nil
		if name, value, joined := strings.Cut(word, "="); isName && joined {
			flag, at.before, at.word = at.flag(name), name+"=", value
		} else if f := at.flag(name); isName && f != nil && !f.IsBool() {
			open = f
		}
		switch child := slices.IndexFunc(at.command.Children, func(n *kong.Node) bool { return n.Name == word }); {
		case flag != nil:
			at.value = flag.Value
			if slices.Contains(root.Flags, flag) {
				at.remote = append(at.remote, "--"+flag.Name+"="+at.word)
			}
		case isName:
		case child >= 0 && i < len(words)-1:
			at.command = at.command.Children[child]
		case arguments < len(at.command.Positional):
			at.value = at.command.Positional[arguments]
			if !at.value.IsSlice() {
				arguments++
			}
		}
	}
	return at
}

func (at cursor) flag(name string) *kong.Flag {
	for _, f := range slices.Concat(at.command.AllFlags(false)...) {
		if "--"+f.Name == name {
			return f
		}
	}
	return nil
}

// names returns the commands that may come here or, if there are none or a flag is begun, the flags.
func (at cursor) names() (names []string) {
	for _, child := range at.command.Children {
		if !child.Hidden {
			names = append(names, child.Name)
		}
	}
	if at.before == "" && (len(names) == 0 || strings.HasPrefix(at.word, "-")) {
		for _, f := range slices.Concat(at.command.AllFlags(true)...) {
			names = append(names, "--"+f.Name)
		}
	}
	return names
}

// serverIDs returns none if the cluster does not answer soon: a prompt is no place for an error.
func serverIDs(ctx context.Context, flags []string) (ids []string) {
	var r remote
	if _, err := kong.Must(&r, kong.NoDefaultHelp()).Parse(flags); err != nil {
		return nil
	}
	client, err := r.source()
	if err != nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 4*time.Second)
	defer cancel()
	status, err := client.Status(ctx)
	if err != nil {
		return nil
	}
	for _, m := range status.Members {
		ids = append(ids, string(m.ID))
	}
	if s := status.State; s != nil {
		for _, srv := range s.Servers {
			ids = append(ids, string(srv.ID))
		}
		for _, id := range slices.Concat(s.Config.Drained, s.Config.Retired) {
			ids = append(ids, string(id))
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}
