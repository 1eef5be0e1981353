package switching

import (
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/compat"
)

// zonePromoter wants one stable voter in each zone, and uses every part of the Promoter interface.
type zonePromoter struct{}

// zoneConfig is its Config.Ext.
type zoneConfig struct {
	tag    string
	leader raft.ServerID
	keep   raft.ServerID // is never pruned
}

type zones map[string][]raft.ServerID

func (zonePromoter) GetServerExt(c *autopilot.Config, s *autopilot.ServerState) any {
	return s.Server.Meta[c.Ext.(zoneConfig).tag]
}

func (zonePromoter) GetStateExt(_ *autopilot.Config, s *autopilot.State) any {
	z := zones{}
	for _, id := range slices.Sorted(maps.Keys(s.Servers)) {
		zone := s.Servers[id].Server.Ext.(string)
		z[zone] = append(z[zone], id)
	}
	return z
}

func (zonePromoter) GetNodeTypes(_ *autopilot.Config, s *autopilot.State) map[raft.ServerID]autopilot.NodeType {
	types := map[raft.ServerID]autopilot.NodeType{}
	for id, srv := range s.Servers {
		switch {
		case srv.Server.Ext == "":
			types[id] = "replica"
		case srv.HasVotingRights():
			types[id] = "zone-voter"
		default:
			types[id] = "zone-standby"
		}
	}
	return types
}

func (zonePromoter) IsPotentialVoter(t autopilot.NodeType) bool { return t != "replica" }

func (zonePromoter) CalculatePromotionsAndDemotions(c *autopilot.Config, s *autopilot.State) autopilot.RaftChanges {
	changes := autopilot.RaftChanges{Leader: c.Ext.(zoneConfig).leader}
	for _, members := range s.Ext.(zones) {
		members = slices.Clone(members)
		autopilot.SortServers(members, s)
		chosen := slices.IndexFunc(members, func(id raft.ServerID) bool {
			srv := s.Servers[id]
			return srv.Server.NodeType != "replica" && srv.Health.IsStable(time.Now(), s.ServerStabilizationTime(c))
		})
		for i, id := range members {
			switch votes := s.Servers[id].HasVotingRights(); {
			case i == chosen && !votes:
				changes.Promotions = append(changes.Promotions, id)
			case i != chosen && votes && chosen >= 0:
				changes.Demotions = append(changes.Demotions, id)
			}
		}
	}
	return changes
}

func (zonePromoter) FilterFailedServerRemovals(c *autopilot.Config, _ *autopilot.State, f *autopilot.FailedServers) *autopilot.FailedServers {
	kept := func(s *autopilot.Server) bool { return s.ID == c.Ext.(zoneConfig).keep }
	f.FailedVoters, f.FailedNonVoters = slices.DeleteFunc(f.FailedVoters, kept), slices.DeleteFunc(f.FailedNonVoters, kept)
	return f
}
