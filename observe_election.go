package autopilot

import "time"

// startTogether has the waits of ServerStabilizationTime that begin with an election end together, with the
// last. The first replies come in the order of raft's timers, and the server that happened to be stable
// first would take a vote that is meant for another, only to pass it on a moment later.
func startTogether(s *State) {
	window := s.Config.LastContactThreshold / 2
	if s.Time.Sub(s.Elected) > window || s.Config.ServerStabilizationTime <= window {
		return
	}
	var latest time.Time
	for i := range s.Servers {
		latest = later(latest, s.Servers[i].HealthySince)
	}
	for i := range s.Servers {
		for _, since := range []*time.Time{&s.Servers[i].HealthySince, &s.Servers[i].UnresponsiveSince} {
			if !since.Before(s.Elected) {
				*since = later(*since, latest)
			}
		}
	}
}
