package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/operator"
)

type checkCommand struct {
	Stop []raft.ServerID `required:"" placeholder:"ID" help:"The servers to stop."`
	waitFlags
	jsonFlag
}

func (c checkCommand) Run(e *env, client *source) error {
	if len(c.Stop) == 0 {
		return errors.New("--stop names no server")
	}
	progress := *e
	if c.JSON {
		progress.out = io.Discard
	}
	a, err := c.await(&progress, func(ctx context.Context) (answer, error) {
		v, err := client.SafeToStop(ctx, trimmed(c.Stop)...)
		return answer{v.Safe, v.Reason}, err
	})
	if err != nil {
		return err
	}
	verdict, notes := progress.conclude(a, "safe", "not safe"), client.caveats()
	if c.JSON {
		err = writeJSON(e.out, struct {
			operator.Verdict
			caveats
		}{operator.Verdict{Safe: a.yes, Reason: a.reason}, notes})
	} else if notes.Source != "" {
		w := bytes.NewBufferString("\n")
		notes.write(w)
		err = e.show(w)
	}
	return cmp.Or(err, verdict)
}

type exportCommand struct {
	JSON bool `help:"Accepted; the file is JSON in any case."`
}

func (exportCommand) Run(e *env, client *source) error {
	s, err := currentState(e, client)
	if err != nil {
		return err
	}
	file, err := clusterfile.Marshal(s)
	if err == nil {
		_, err = e.out.Write(file)
	}
	return err
}

// trimmed takes "a, b" for a,b.
func trimmed(ids []raft.ServerID) []raft.ServerID {
	for i, id := range ids {
		ids[i] = raft.ServerID(strings.TrimSpace(string(id)))
	}
	return ids
}
