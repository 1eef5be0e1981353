package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/node"
)

// configStore is an autopilot.ConfigStore in the FSM. Node has one too, but kv's clusters have their Config here.
type configStore struct {
	raft  *raft.Raft
	fsm   *fsm
	first autopilot.Config
	file  []byte // of --config
}

func (c *configStore) Load(context.Context) (autopilot.Config, uint64, error) {
	config, index, err := c.fsm.config()
	if index == 0 {
		return c.first, 0, nil
	}
	return config, index, err
}

func (c *configStore) CompareAndSet(ctx context.Context, config autopilot.Config, index uint64) (bool, error) {
	data, err := json.Marshal(config)
	if err != nil {
		return false, err
	}
	return apply(ctx, c.raft, command{Op: opConfig, Config: data, Index: index})
}

// storeFirst has the first leader store its Config, which every server goes by from then on.
func (c *configStore) storeFirst(ctx context.Context, log hclog.Logger) {
	for sleep(ctx, 100*time.Millisecond) {
		if _, index, _ := c.fsm.config(); index > 0 {
			return
		}
		if c.raft.State() == raft.Leader {
			if _, err := c.CompareAndSet(ctx, c.first, 0); err != nil {
				log.Warn("could not store the first Config yet", "error", err)
			}
		}
	}
}

// readFile reads the Config to store if the cluster has none yet.
func (c *configStore) readFile(path string) error {
	c.first = autopilot.DefaultConfig()
	if path == "" {
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	var text bytes.Buffer
	c.first, err = clusterfile.ReadConfig(io.TeeReader(file, &text), c.first)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	c.file = text.Bytes()
	return nil
}

// warnOfFile names the settings in --config that the cluster does not go by. It waits for the leader's
// Config, as this server's own copy may be an old one that it is still replaying.
func (c *configStore) warnOfFile(ctx context.Context, n *node.Node, log hclog.Logger) {
	const ignored = "--config is ignored, as the cluster has a Config already, and these settings differ"
	for c.file != nil && sleep(ctx, 250*time.Millisecond) {
		status := n.Status()
		if status.Notice != "" || status.State.Problem != "" {
			continue
		}
		// Over the stored Config, so that only what the file names can differ.
		wanted, err := clusterfile.ReadConfig(bytes.NewReader(c.file), status.State.Config)
		if err != nil {
			log.Warn(ignored, "error", err)
		} else if inFile, stored := differences(wanted, status.State.Config); inFile != "" {
			log.Warn(ignored, "file", inFile, "cluster", stored, "to_change_them", "autopilot config set "+inFile)
		}
		return
	}
}

// differences returns the settings in which a and b differ, as arguments for a shell.
func differences(a, b autopilot.Config) (ofA, ofB string) {
	x, y := settingsOf(a), settingsOf(b)
	for _, key := range slices.Sorted(maps.Keys(x)) {
		if x[key] != y[key] {
			ofA, ofB = ofA+" "+key+"="+x[key], ofB+" "+key+"="+y[key]
		}
	}
	return strings.TrimSpace(ofA), strings.TrimSpace(ofB)
}

func settingsOf(c autopilot.Config) map[string]string {
	var fields map[string]json.RawMessage
	text, _ := json.Marshal(c) // a Config always marshals, to an object
	_ = json.Unmarshal(text, &fields)
	delete(fields, "reserved") // no setting
	settings := map[string]string{}
	for key, field := range fields {
		value, list := string(field), []string{}
		if json.Unmarshal(field, &list) == nil {
			value = strings.Join(slices.Sorted(slices.Values(list)), ",")
		} else {
			_ = json.Unmarshal(field, &value) // a number or a boolean stays as it is
		}
		if strings.ContainsAny(value, " \t\n\"'`$&|;<>()[]{}*?!#~\\") {
			value = "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
		}
		settings[key] = value
	}
	return settings
}
