package autopilot

import "github.com/hashicorp/raft"

// A Promoter decides who may vote and who should. It states a goal and the autopilot finds a safe
// way there, so no Promoter can cost a quorum.
//
// Its methods must be pure: no clock, I/O or waiting, and equal results for equal input. They must
// not change the Tags they are given, or keep State.Servers after they return.
type Promoter interface {
	// NodeType classifies a listed server.
	NodeType(Server) NodeType
	// IsPotentialVoter reports whether servers of a type may vote.
	IsPotentialVoter(NodeType) bool
	// Propose returns the voters it wants, and a leader if it cares.
	Propose(State) Proposal
}

// Proposal is a Promoter's goal.
type Proposal struct {
	// Voters are all the servers that should vote. Any other voter is demoted.
	Voters []raft.ServerID
	// Leader is the voter that should lead, or empty if any will do.
	Leader raft.ServerID
}

// NodeType is a Promoter's name for a kind of server.
type NodeType string

// TypeVoter is a server that votes, or will once it is stable.
const TypeVoter NodeType = "voter"

// DefaultPromoter is the built-in Promoter. Embed it to change part of what it does: Propose goes
// by ServerState.Eligible, and so respects the NodeType and IsPotentialVoter of the type around it.
type DefaultPromoter struct{}

// NodeType returns TypeVoter.
func (DefaultPromoter) NodeType(Server) NodeType { return TypeVoter }

// IsPotentialVoter accepts TypeVoter.
func (DefaultPromoter) IsPotentialVoter(t NodeType) bool { return t == TypeVoter }

// Propose wants every eligible server that votes already or is stable.
func (DefaultPromoter) Propose(s State) Proposal {
	voters := make([]raft.ServerID, 0, len(s.Servers))
	for i := range s.Servers {
		if srv := &s.Servers[i]; srv.Eligible && (srv.voter() || srv.Stable) {
			voters = append(voters, srv.ID)
		}
	}
	return Proposal{Voters: voters}
}

// proposer calls a Promoter on a copy of the State, so that one that sorts, filters or edits its
// argument cannot mislead the guard.
type proposer struct {
	Promoter
	scratch []ServerState
}

func (p *proposer) propose(s State) Proposal {
	if _, builtIn := p.Promoter.(DefaultPromoter); !builtIn {
		p.scratch = append(p.scratch[:0], s.Servers...)
		s.Servers, s.Config = p.scratch, s.Config.clone()
	}
	s.Holds, s.Steps = nil, nil
	return p.Propose(s)
}

// classify asks the Promoter what kind of server s is.
func (p *proposer) classify(s *ServerState) {
	s.NodeType = p.NodeType(s.Server)
	s.Eligible = p.IsPotentialVoter(s.NodeType)
}
