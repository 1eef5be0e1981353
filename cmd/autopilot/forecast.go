package main

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

type forecastCommand struct {
	Stop       []raft.ServerID `placeholder:"ID" help:"Suppose that these servers stop."`
	StayListed bool            `help:"Suppose that the Delegate goes on listing those as it does now."`
	Add        []string        `placeholder:"ID[,KEY=VALUE]" help:"Suppose new servers, as in d,zone=a,version=2.0.0. Repeatable."`
	Set        []string        `sep:"none" placeholder:"KEY=VALUE" help:"Suppose this setting. Repeatable."`
	jsonFlag
}

func (c forecastCommand) Run(e *env, client *source) error {
	whatIf, err := c.whatIf(e, client)
	if err != nil {
		return err
	}
	outlook, err := client.Forecast(e.ctx, whatIf)
	if err != nil {
		return err
	}
	if c.JSON {
		return writePlanJSON(e.out, outlook, client.caveats())
	}
	var w bytes.Buffer
	writeTimeline(&w, outlook)
	client.caveats().write(&w)
	return e.show(&w)
}

func (c forecastCommand) whatIf(e *env, client *source) (autopilot.WhatIf, error) {
	w := autopilot.WhatIf{Stop: trimmed(c.Stop), StayListed: c.StayListed}
	if len(c.Set)+len(c.Add) == 0 {
		return w, nil
	}
	stored, err := client.Config(e.ctx)
	if err == nil && len(c.Set) > 0 {
		stored.Config, err = edited(stored.Config, c.Set)
		w.Config = &stored.Config
	}
	if err == nil {
		w.Add, err = newServers(c.Add, stored.Config)
	}
	return w, err
}

// newServers reads the items of --add. An ID begins a server, and each KEY=VALUE describes the last one.
func newServers(items []string, c autopilot.Config) (servers []autopilot.Server, err error) {
	for _, item := range items {
		key, value, describes := strings.Cut(strings.TrimSpace(item), "=")
		switch {
		case !describes && strings.ReplaceAll(key, "-", "_") == "read_replica":
			err = errors.New("write read_replica=true")
		case !describes:
			servers = append(servers, autopilot.Server{ID: raft.ServerID(key), Status: autopilot.StatusAlive, Tags: map[string]string{}})
		case len(servers) == 0:
			err = errors.New("a server's ID must come first")
		default:
			err = setField(&servers[len(servers)-1], c, key, value)
		}
		if err != nil {
			return nil, fmt.Errorf("--add %q: %w", item, err)
		}
	}
	return servers, nil
}

func setField(s *autopilot.Server, c autopilot.Config, key, value string) (err error) {
	if tag, isTag := strings.CutPrefix(key, "tags."); isTag {
		s.Tags[tag] = value
		return nil
	}
	switch strings.ReplaceAll(key, "-", "_") {
	case "address":
		s.Address = raft.ServerAddress(value)
	case "zone":
		s.Tags[c.ZoneTag] = value
		if c.ZoneTag == "" {
			return errors.New("the cluster has no zones, as zone_tag is not set")
		}
	case "version":
		s.Version = value
		if c.VersionTag != "" {
			s.Tags[c.VersionTag] = value
		}
	case "read_replica":
		s.ReadReplica, err = strconv.ParseBool(value)
		if err != nil {
			return errors.New("it must be true or false")
		}
	case "leader_priority":
		s.LeaderPriority, err = strconv.Atoi(value)
		if err != nil {
			return errors.New("it must be a whole number")
		}
	default:
		return errors.New("the keys are zone, version, address, read_replica, leader_priority and tags.NAME")
	}
	return nil
}
