package main

import (
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/autopilot/autopilot"
)

// serveReady speaks for this node alone, so that one server's trouble does not take all out of service.
func (s *server) serveReady(w http.ResponseWriter, _ *http.Request) {
	if reason := s.notReady(); reason != "" {
		reply(w, http.StatusServiceUnavailable, "not ready: "+reason)
		return
	}
	reply(w, http.StatusOK, "ready")
}

func (s *server) notReady() string {
	const backlog = 1000 // entries
	// A server that stores nothing cannot tell that it is behind. The leader can, and knows whether all are.
	unfit, reason := s.feed.Unfit(s.id)
	switch _, leader := s.raft.LeaderWithID(); {
	case s.stopping.Load():
		return "it is shutting down"
	case len(s.members()) == 0:
		return "it is not part of a cluster yet"
	case s.left.Load() && !s.isMember():
		return "it has left, and has been removed from the cluster"
	case s.left.Load():
		return "it has left, and waits to be removed"
	case !s.isMember():
		return "it is not in raft's configuration: it has been removed, or has not been added yet"
	case leader == "":
		return "no leader is in touch with it: there is none, or this server is cut off or has been removed"
	case unfit:
		return reason
	case s.raft.AppliedIndex()+backlog < s.raft.CommitIndex(), s.raft.LastIndex()+backlog < storedByMajority(s.operator.Status().State):
		return "it is catching up"
	}
	return ""
}

// storedByMajority returns the last index that a majority of the voters had in a leader's State, if there is one.
func storedByMajority(s *autopilot.State) uint64 {
	if s == nil {
		return 0
	}
	var indexes []uint64
	for _, srv := range s.Servers {
		if srv.Suffrage == autopilot.Voter {
			indexes = append(indexes, srv.LastIndex)
		}
	}
	slices.Sort(indexes)
	return indexes[(len(indexes)-1)/2]
}

// shunLeadership hands over whenever this server is elected after it has left. Without gossip it
// could not add the replacement that its own removal waits for.
func (s *server) shunLeadership(ctx context.Context) {
	for sleep(ctx, time.Second) {
		if !s.left.Load() {
			continue
		}
		if err := s.pilot.HandOver(ctx); err != nil {
			s.log.Warn("this server has left, and still leads", "error", err)
		}
	}
}

// serveLeave takes this server out of the cluster for good. The process runs on, as the guard may
// need its vote until there is a replacement.
func (s *server) serveLeave(w http.ResponseWriter, r *http.Request) {
	if !s.authorize(r, strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), true) {
		reply(w, http.StatusForbidden, "leaving needs the header Authorization: Bearer, with this server's AUTOPILOT_TOKEN")
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), 10*time.Second)
	defer cancel()
	err := s.pilot.HandOver(ctx)
	if err == nil {
		err = s.gossip.Leave()
	}
	if err != nil {
		reply(w, http.StatusConflict, "it cannot leave: "+err.Error())
		return
	}
	s.left.Store(true)
	for s.isMember() {
		if !sleep(ctx, 50*time.Millisecond) {
			reply(w, http.StatusAccepted, "it has left, but is still a member; the leader's holds say why. Keep it running")
			return
		}
	}
	reply(w, http.StatusOK, "it has been removed, and can be stopped")
}
