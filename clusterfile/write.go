package clusterfile

import (
	"encoding/json"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// Marshal returns a State as a cluster file in JSON. A file has one clock for each server, and none
// of what only a running leader knows, such as flapping, so its plan may differ from the leader's own.
func Marshal(s autopilot.State) ([]byte, error) {
	file := struct {
		Config  autopilot.Config `json:"config"`
		Leader  raft.ServerID    `json:"leader"`
		Servers []server         `json:"servers"`
	}{Config: s.Config, Leader: s.Leader}
	for _, srv := range s.Servers {
		file.Servers = append(file.Servers, export(s, srv))
	}
	data, err := json.MarshalIndent(file, "", "  ")
	return append(data, '\n'), err
}

type server struct {
	autopilot.Server
	Status      string             `json:"status"`
	Suffrage    autopilot.Suffrage `json:"suffrage"`
	RaftAddress raft.ServerAddress `json:"raft_address,omitempty"`
	Answering   bool               `json:"answering"`
	Lag         uint64             `json:"lag,omitempty"`
	For         string             `json:"for"`
}

func export(s autopilot.State, srv autopilot.ServerState) server {
	e := server{Server: srv.Server, Status: srv.Status.String(), Suffrage: srv.Suffrage, Answering: srv.Answering}
	since := s.Time
	switch {
	case srv.Stale:
		e.Status, e.Address, since = "stale", srv.RaftAddress, srv.StaleSince
	case srv.Address != srv.RaftAddress: // as in a forecast, it is taken to answer where it is listed
		e.RaftAddress, e.Answering = srv.RaftAddress, srv.Answering || srv.Status == autopilot.StatusAlive || srv.Status == autopilot.StatusUnknown
	}
	if !srv.Stale && !srv.SilentSince.IsZero() {
		since = srv.SilentSince
	} else if srv.Healthy {
		since = srv.HealthySince
	}
	if srv.Lagging {
		e.Lag = max(srv.Lag, s.Config.MaxTrailingLogs+1)
	}
	e.For = s.Time.Sub(since).Round(time.Millisecond).String()
	return e
}
