package main

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/internal/document"
	"github.com/autopilot/autopilot/internal/foreign"
)

type planCommand struct {
	File   string   `arg:"" help:"A cluster file, the autopilot state that Consul or Vault prints, or - for standard input."`
	Config string   `placeholder:"FILE" help:"Settings to apply, in our words or as Consul or Vault prints them."`
	Set    []string `sep:"none" placeholder:"KEY=VALUE" help:"Suppose this setting. Repeatable."`
	jsonFlag
}

// load returns the text of a file, and what to call it in an error.
func (e *env) load(path string) (text []byte, name string, err error) {
	in, name, err := e.open(path)
	if err != nil {
		return nil, name, err
	}
	defer in.Close()
	text, err = document.Load(in)
	if err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	return text, name, err
}

// withConfigFile returns a Config with the settings of --config.
func (c planCommand) withConfigFile(e *env, config autopilot.Config) (autopilot.Config, error) {
	if c.Config == "" {
		return config, nil
	}
	text, name, err := e.load(c.Config)
	if err != nil {
		return config, err
	}
	config, err = foreign.ReadConfig(text, config)
	if err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	return config, err
}

// read takes a text for a report of Consul's or Vault's only if it is no cluster file.
func (c planCommand) read(e *env, text []byte, name string) (cluster clusterfile.Cluster, notes caveats, err error) {
	cluster, err = clusterfile.Read(bytes.NewBuffer(text))
	if err == nil {
		cluster.State.Config, err = c.withConfigFile(e, cluster.State.Config)
		return cluster, notes, err
	}
	report, theirErr := foreign.Read(text)
	if errors.Is(theirErr, foreign.ErrNoReport) {
		theirErr = err
	}
	if theirErr != nil {
		return cluster, notes, fmt.Errorf("%s: %w", name, theirErr)
	}
	config, err := c.withConfigFile(e, report.Config())
	config = report.WithTags(config)
	cluster.State, cluster.Down = report.Facts(config)
	return cluster, caveats{report.Product(), report.Notes(config, c.Config != "")}, err
}

func (c planCommand) Run(e *env) error {
	file, name, err := e.load(c.File)
	if err != nil {
		return err
	}
	cluster, notes, err := c.read(e, file, name)
	if err == nil {
		cluster.State.Config, err = withSettings(cluster.State.Config, c.Set)
	}
	if err != nil {
		return err
	}
	outlook, err := cluster.Forecast(nil)
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	if c.JSON {
		return writePlanJSON(e.out, outlook, notes)
	}

	var text bytes.Buffer
	writeTimeline(&text, outlook)
	if cluster.State.Config.Paused {
		cluster.State.Config.Paused = false
		outlook, err = cluster.Forecast(nil)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		text.WriteString("If it were resumed now:\n\n")
		writeTimeline(&text, outlook)
	}
	notes.write(&text)
	return e.show(&text)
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
