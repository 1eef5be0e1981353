package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/operator"
)

type configCommand struct {
	Get configGet `cmd:"" help:"Print the Config, as YAML that kv --config and cluster files take."`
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
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		if string(settings[key]) == "null" {
			settings[key] = []byte("[]")
		}
		err = errors.Join(err, e.say("%s: %s", key, settings[key]))
	}
	if stored.Config.StallThreshold == 0 { // as a comment, since a server of an earlier release refuses the key
		err = errors.Join(err, e.say("# stall_threshold is not set, which means %s", autopilot.DefaultStallThreshold))
	}
	return err
}

type configSet struct {
	Settings []string `arg:"" name:"KEY=VALUE" help:"As in min_quorum=5 stale_grace=1m drained=a,b."`
}

func (c configSet) Run(e *env, client operator.Client) error {
	stored, err := client.Config(e.ctx)
	if err == nil {
		stored.Config, err = edited(stored.Config, c.Settings)
	}
	if err == nil {
		err = client.SetConfig(e.ctx, stored)
	}
	if err != nil {
		return err
	}
	return e.say("set %s", strings.Join(c.Settings, " "))
}

// edited returns a Config with some settings changed.
func edited(c autopilot.Config, settings []string) (autopilot.Config, error) {
	var fields []string
	for _, setting := range settings {
		key, value, ok := strings.Cut(setting, "=")
		if !ok {
			return c, fmt.Errorf("%q is not KEY=VALUE", setting)
		}
		key = strings.ReplaceAll(key, "-", "_")
		field, _ := json.Marshal(map[string]string{key: value}) // strings always marshal
		if strings.EqualFold(key, "drained") {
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
		if id = strings.Trim(id, ` "'`); id != "" {
			ids = append(ids, id)
		}
	}
	return ids
}
