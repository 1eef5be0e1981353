package gossip

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// A record travels as serf tags: these, and the application's own as they are. Tags with the prefix
// that are not known here are skipped, so a later release can add some.
const (
	prefix         = "ap."
	tagID          = prefix + "id"
	tagAddress     = prefix + "raft"
	tagStarted     = prefix + "started" // Unix milliseconds
	tagVersion     = prefix + "version"
	tagReadReplica = prefix + "replica"
	tagDrain       = prefix + "drain"
	tagPriority    = prefix + "priority"
)

func encode(s autopilot.Server, started time.Time) (map[string]string, error) {
	if err := s.Validate(); err != nil {
		return nil, err
	}
	tags := map[string]string{tagID: string(s.ID), tagAddress: string(s.Address), tagStarted: fmt.Sprint(started.UnixMilli())}
	for key, value := range s.Tags {
		if strings.HasPrefix(key, prefix) {
			return nil, fmt.Errorf("the tag %q begins with %q, which is reserved", key, prefix)
		}
		tags[key] = value
	}
	if s.Version != "" {
		tags[tagVersion] = s.Version
	}
	if s.ReadReplica {
		tags[tagReadReplica] = "1"
	}
	if s.Drain {
		tags[tagDrain] = "1"
	}
	if s.LeaderPriority != 0 {
		tags[tagPriority] = fmt.Sprint(s.LeaderPriority)
	}
	return tags, nil
}

func decode(tags map[string]string) (s autopilot.Server, started time.Time, err error) {
	s = autopilot.Server{ID: raft.ServerID(tags[tagID]), Address: raft.ServerAddress(tags[tagAddress]), Version: tags[tagVersion]}
	if err := s.Validate(); err != nil {
		return s, started, err
	}
	number := func(key string) int64 {
		n, parseErr := strconv.ParseInt(cmp.Or(tags[key], "0"), 10, 64)
		if parseErr != nil {
			err = fmt.Errorf("the tag %s is %q, which is no number", key, tags[key])
		}
		return n
	}
	s.ReadReplica, s.Drain, s.LeaderPriority = number(tagReadReplica) != 0, number(tagDrain) != 0, int(number(tagPriority))
	started = time.UnixMilli(number(tagStarted))
	for key, value := range tags {
		if !strings.HasPrefix(key, prefix) {
			if s.Tags == nil {
				s.Tags = map[string]string{}
			}
			s.Tags[key] = value
		}
	}
	return s, started, err
}
