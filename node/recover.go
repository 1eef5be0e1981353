package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/folder"
)

// recoverCluster makes this server a cluster of its own, if an operator has put a peers.json there
// after a lost quorum. Until that file is removed, a crash only has it done again.
func (n *Node) recoverCluster() error {
	f := n.folder
	path := filepath.Join(f.Dir, "peers.json")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	var self raft.Server
	if err == nil {
		self, err = n.readPeers(text)
	}
	if err == nil {
		err = raft.RecoverCluster(n.options.Raft, n.fsm, f.Logs, f.Stable, f.Snapshots, n.monitor.Transport(), raft.Configuration{Servers: []raft.Server{self}})
	}
	if err == nil {
		err = n.monitor.Recovered("")
	}
	if err != nil {
		return fmt.Errorf("recovering from %s: %w", path, err)
	}
	n.log.Warn("recovered from peers.json; the other servers must join with empty folders", "id", self.ID, "address", self.Address)
	return os.Remove(path) // or the next restart would undo every change since
}

// A peer is an entry of raft's peers.json.
type peer struct {
	ID       raft.ServerID      `json:"id"`
	Address  raft.ServerAddress `json:"address"`
	NonVoter bool               `json:"non_voter,omitempty"`
}

// readPeers takes a file that names this server alone. Survivors that recover together each take their
// own log for committed, so they differ for good, and the one that is furthest behind may lead.
func (n *Node) readPeers(text []byte) (raft.Server, error) {
	text = folder.WithoutBOM(text)
	var peers []peer
	var addresses []string
	var problem string
	switch err := json.Unmarshal(text, &peers); {
	case json.Unmarshal(text, &addresses) == nil && len(addresses) > 0:
		problem = "it is a list of addresses, the form that raft had before servers had IDs"
	case err != nil:
		problem = fmt.Sprintf("it cannot be read (%v)", err)
	case !slices.ContainsFunc(peers, func(p peer) bool { return p.ID == n.self.ID }):
		problem = fmt.Sprintf("it does not name this server, %q", n.self.ID)
	case len(peers) > 1:
		problem = "it names other servers too, which can lose acknowledged writes and leave the servers with different data"
	case peers[0].NonVoter || peers[0].Address == "":
		problem = "it must give this server an address and a vote"
	default:
		return raft.Server{ID: n.self.ID, Address: peers[0].Address}, nil
	}
	right, _ := json.Marshal([]peer{{ID: n.self.ID, Address: n.self.Address}}) // strings
	return raft.Server{}, fmt.Errorf("%s. Nothing has been changed. Recover only the survivor that `autopilot recover` names; "+
		"if that is this one, the file must read %s", problem, right)
}
