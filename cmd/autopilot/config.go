package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/operator"
)

type configCommand struct {
	Get configGet `cmd:"" help:"Print the Config, as YAML that plan --config takes."`
	Set configSet `cmd:"" help:"Change settings, all or none."`
}

type configGet struct{ jsonFlag }

func (c configGet) Run(e *env, client *source) error {
	stored, err := client.Config(e.ctx)
	if err != nil {
		return err
	}
	if c.JSON {
		return writeJSON(e.out, stored)
	}
	var settings map[string]json.RawMessage
	data, err := json.Marshal(stored.Config)
	if err == nil {
		err = json.Unmarshal(data, &settings)
	}
	delete(settings, "reserved") // no setting
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		err = errors.Join(err, e.say("%s: %s", key, settings[key]))
	}
	if stored.Config.StallThreshold == 0 {
		err = errors.Join(err, e.say("# a stall_threshold of 0s means %s", autopilot.DefaultStallThreshold))
	}
	return err
}

type configSet struct {
	Settings []string `arg:"" name:"KEY=VALUE" help:"As in min_quorum=5 stale_grace=1m drained=a,b."`
}

func (c configSet) Run(e *env, client operator.Client) error {
	stored, err := client.Config(e.ctx)
	if err == nil {
		stored.Config, err = withSettings(stored.Config, c.Settings)
	}
	if err != nil {
		return err
	}
	risks := newRisks(e.ctx, client, stored.Config)
	if err := client.SetConfig(e.ctx, stored); err != nil {
		return err
	}
	for _, r := range risks {
		err = errors.Join(err, e.warn("%s: %s", r.Kind, r.Reason))
	}
	return errors.Join(err, e.say("set %s", strings.Join(c.Settings, " ")))
}

// newRisks returns the risks that the cluster would end up with under a Config, and would not under its own.
// A forecast that fails or is slow must not keep an operator from changing a setting.
func newRisks(ctx context.Context, client operator.Client, c autopilot.Config) []autopilot.Risk {
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	with, err := client.Forecast(ctx, autopilot.WhatIf{Config: &c})
	if err != nil || len(with.End.Risks) == 0 {
		return nil
	}
	without, _ := client.Forecast(ctx, autopilot.WhatIf{}) // then all count as new
	return slices.DeleteFunc(with.End.Risks, func(r autopilot.Risk) bool { return slices.Contains(without.End.Risks, r) })
}

// withSettings returns a Config with some settings changed.
func withSettings(c autopilot.Config, settings []string) (autopilot.Config, error) {
	var fields []string
	for _, setting := range settings {
		key, value, ok := strings.Cut(setting, "=")
		if !ok {
			return c, fmt.Errorf("%q is not KEY=VALUE", setting)
		}
		key = strings.ReplaceAll(key, "-", "_")
		field, _ := json.Marshal(map[string]string{key: value}) // strings always marshal
		if strings.EqualFold(key, "reserved") {
			return c, errors.New("reserved is no setting; use autopilot reserve and release")
		}
		if strings.EqualFold(key, "drained") || strings.EqualFold(key, "retired") {
			field, _ = json.Marshal(map[string][]string{key: splitIDs(value)})
		}
		fields = append(fields, string(field[1:len(field)-1]))
	}
	c, err := clusterfile.ReadConfig(strings.NewReader("{"+strings.Join(fields, ",")+"}"), c)
	if err != nil {
		return c, errors.New(strings.TrimPrefix(err.Error(), "line 1: "))
	}
	return c, nil
}

// splitIDs reads a,b and also ["a", "b"], which is how config get prints it.
func splitIDs(list string) []string {
	if strings.HasPrefix(list, "[") && strings.HasSuffix(list, "]") {
		list = list[1 : len(list)-1]
	}
	ids := []string{}
	for id := range strings.SplitSeq(list, ",") {
		id = strings.Trim(id, ` "'`)
		if id != "" {
			ids = append(ids, id)
		}
	}
	return ids
}
