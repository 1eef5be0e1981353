package main

import "github.com/autopilot/autopilot"

// ssdVoters lets only servers with a fast disk vote, as every write waits for the voters' disks.
// All else is the built-in Promoter's, which accepts no node type that it does not know.
type ssdVoters struct{ autopilot.DefaultPromoter }

func (p ssdVoters) NodeType(s autopilot.Server) autopilot.NodeType {
	if s.Tags["disk"] != "ssd" {
		return "slow-disk"
	}
	return p.DefaultPromoter.NodeType(s)
}
