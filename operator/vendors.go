package operator

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/document"
)

// Consul and Vault describe a State with the same facts under other names. These are in Consul's;
// Vault's types have the same fields, so that one converts to the other.

type consulServer struct {
	ID, Name       raft.ServerID
	Address        raft.ServerAddress
	NodeStatus     string
	Version        string
	LastContact    string
	LastTerm       uint64
	LastIndex      uint64
	Healthy        bool
	StableSince    time.Time
	RedundancyZone string `json:",omitempty"`
	UpgradeVersion string `json:",omitempty"`
	ReadReplica    bool
	Status         string
	Meta           map[string]string
	NodeType       autopilot.NodeType
}

type consulZone struct {
	Servers, Voters  []raft.ServerID
	FailureTolerance int
}

type consulVersions struct {
	TargetVersionVoters       []raft.ServerID `json:",omitempty"`
	TargetVersionNonVoters    []raft.ServerID `json:",omitempty"`
	TargetVersionReadReplicas []raft.ServerID `json:",omitempty"`
	OtherVersionVoters        []raft.ServerID `json:",omitempty"`
	OtherVersionNonVoters     []raft.ServerID `json:",omitempty"`
	OtherVersionReadReplicas  []raft.ServerID `json:",omitempty"`
}

// membersOf leaves out the servers that are only listed, which neither vendor shows.
func membersOf(s autopilot.State) []autopilot.ServerState {
	return slices.DeleteFunc(slices.Clone(s.Servers), func(srv autopilot.ServerState) bool { return srv.Suffrage == autopilot.NonMember })
}

func describe(s autopilot.State, srv autopilot.ServerState) consulServer {
	d := consulServer{
		ID: srv.ID, Name: srv.ID, Address: srv.RaftAddress, NodeStatus: srv.Status.String(), Version: srv.Version,
		LastContact: s.Time.Sub(cmp.Or(srv.LastContact, s.Elected)).String(), LastTerm: srv.Term, LastIndex: srv.LastIndex,
		Healthy: srv.Healthy, StableSince: cmp.Or(srv.HealthySince, srv.SilentSince, srv.StaleSince, s.Elected).UTC(),
		RedundancyZone: srv.Zone, UpgradeVersion: srv.Tags[s.Config.VersionTag], ReadReplica: srv.ReadReplica,
		Status: string(srv.Suffrage), Meta: srv.Tags, NodeType: srv.NodeType,
	}
	if srv.Stale {
		d.NodeStatus = autopilot.StatusUnknown.String()
	}
	if srv.ID == s.Leader {
		d.Status = "leader"
	}
	return d
}

// versionsOf sorts the members of a zone, or all of them, by version and role.
func versionsOf(s autopilot.State, zone string) (v consulVersions) {
	for _, srv := range s.Servers {
		lists := [...]*[]raft.ServerID{&v.TargetVersionVoters, &v.TargetVersionNonVoters, &v.TargetVersionReadReplicas}
		if slices.Contains(s.Upgrade.Old, srv.ID) {
			lists = [...]*[]raft.ServerID{&v.OtherVersionVoters, &v.OtherVersionNonVoters, &v.OtherVersionReadReplicas}
		} else if !slices.Contains(s.Upgrade.New, srv.ID) {
			continue
		}
		list := lists[1]
		if srv.Suffrage == autopilot.Voter {
			list = lists[0]
		} else if !srv.Eligible {
			list = lists[2]
		}
		if zone == "" || srv.Zone == zone {
			*list = append(*list, srv.ID)
		}
	}
	return v
}

// readSettings reads a JSON object. Each key, in lower case, must have a setter, whose error is given its name.
func readSettings(body []byte, setters map[string]func(json.RawMessage) error) error {
	var settings map[string]json.RawMessage
	if err := json.Unmarshal(body, &settings); err != nil || settings == nil {
		return fmt.Errorf("the body must be a JSON object: %w", cmp.Or(err, errors.New("it is null")))
	}
	// The map has kept only the last of a repeated key.
	decoder, seen := json.NewDecoder(bytes.NewReader(body)), map[string]bool{}
	for _, _ = decoder.Token(); decoder.More(); { // the body is valid
		var raw json.RawMessage
		key, _ := decoder.Token()
		_ = decoder.Decode(&raw)
		name := strings.ToLower(fmt.Sprint(key))
		switch set := setters[name]; {
		case set == nil:
			return fmt.Errorf("unknown field %q", key)
		case seen[name]:
			return fmt.Errorf("the field %q is given twice", key)
		case string(raw) != "null":
			if err := set(raw); err != nil {
				return fmt.Errorf("%s: %s is not valid: %w", key, raw, err)
			}
		}
		seen[name] = true
	}
	return nil
}

// unquoted reads a value that may be in quotes.
func unquoted(raw json.RawMessage) string { return strings.TrimSpace(string(bytes.Trim(raw, `"`))) }

func wholeNumber[T int | uint64](to *T) func(json.RawMessage) error {
	return func(raw json.RawMessage) error {
		n, err := strconv.ParseUint(strings.TrimSuffix(unquoted(raw), ".0"), 10, 64)
		*to = T(n)
		if err != nil || *to < 0 || uint64(*to) != n {
			return errors.New("it must be a whole number of 0 or more")
		}
		return nil
	}
}

func boolean(to *bool) func(json.RawMessage) error {
	return func(raw json.RawMessage) (err error) {
		*to, err = strconv.ParseBool(unquoted(raw))
		if err != nil {
			return errors.New("it must be true or false")
		}
		return nil
	}
}

func negated(to *bool) func(json.RawMessage) error {
	return func(raw json.RawMessage) error {
		err := boolean(to)(raw)
		*to = !*to
		return err
	}
}

func text(to *string) func(json.RawMessage) error {
	return func(raw json.RawMessage) error {
		err := json.Unmarshal(raw, to)
		if len(*to) > document.MaxName {
			return fmt.Errorf("it is longer than %d KiB", document.MaxName>>10)
		}
		return err
	}
}

// duration reads a Go duration, days, or a bare number of some unit.
func duration(to *time.Duration, unit string) func(json.RawMessage) error {
	return func(raw json.RawMessage) (err error) {
		value := unquoted(raw)
		if n, err := strconv.ParseFloat(value, 64); err == nil {
			value = strconv.FormatFloat(n, 'f', -1, 64) + unit
		}
		*to, err = document.ParseDuration(value)
		return err
	}
}
