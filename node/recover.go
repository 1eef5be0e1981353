package node

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/internal/durable"
	"github.com/autopilot/autopilot/internal/folder"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/signal"
	"github.com/autopilot/autopilot/operator"
)

// recoveryFile has a server's part in a recovery, from the order until the next one.
const recoveryFile = "recovery.json"

// A recovery is carried out when the server starts. Until it is Done, a crash only has each step done again.
type recovery struct {
	Format int `json:"format"`
	operator.Recovery
	ID   raft.ServerID `json:"id"` // of this server
	Time time.Time     `json:"time"`
	Term uint64        `json:"term"`
	// SetAside means that a server which is not kept has moved its state. What its folder has from then on is new.
	SetAside bool `json:"set_aside,omitempty"`
	Done     bool `json:"done,omitempty"`
}

// aside names the folder for the state from before the recovery.
func (r *recovery) aside() string { return "before-recovery-" + r.Time.Format("20060102-150405") }

func (n *Node) writeRecovery(r *recovery) error {
	text, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return durable.WriteFile(filepath.Join(n.options.Dir, recoveryFile), append(text, '\n'))
}

// recoverer is the Node as an operator.Recoverer.
type recoverer struct{ *Node }

func (n recoverer) Survivor() (operator.Survivor, error) {
	s := operator.Survivor{ID: n.self.ID, Join: cmp.Or(n.GossipAddress(), n.port.address)}
	if n.recovery != nil {
		s.Last = &n.recovery.Recovery
	}
	if n.options.Logs != nil || n.options.Snapshots != nil {
		return s, errors.New("this server's program has stores of its own, which node cannot set aside")
	}
	return s, nil
}

func (n recoverer) Recover(order operator.Recovery) error {
	n.bootstrapping.Lock() // so that two orders do not write one file
	defer n.bootstrapping.Unlock()
	if n.stopping.Load() {
		return fmt.Errorf("%w: it is stopping; start it again", autopilot.ErrNotReady)
	}
	if cluster := n.options.Cluster; cluster != "" && !recoveredFrom(order.Identity, cluster) {
		return fmt.Errorf("the new identity must be made from %q", cluster)
	}
	r := &recovery{Format: format, Recovery: order, ID: n.self.ID, Time: time.Now().UTC(), Term: n.raft.CurrentTerm()}
	if err := n.writeRecovery(r); err != nil {
		return err
	}
	n.shutDown(n.life, errors.New("this server has stopped for a recovery; start it again to finish that"))
	return nil
}

// readRecovery comes before the folder is opened, as it may have to empty that.
func (n *Node) readRecovery() error {
	o, r := &n.options, new(recovery)
	path := filepath.Join(o.Dir, recoveryFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = json.Unmarshal(folder.WithoutBOM(text), r)
	}
	if err == nil {
		err = checkFormat("it", r.Format)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	n.recovery = r
	if r.Keep == r.ID {
		return nil
	}
	if o.Delegate == nil && r.Join != "" { // the servers in Join may be the lost ones
		o.Join = append(o.Join, r.Join)
	}
	if !r.Done {
		o.ID = cmp.Or(o.ID, r.ID)
	}
	if r.SetAside {
		return nil
	}
	if err := folder.SetAside(o.Dir, r.aside()); err != nil {
		return fmt.Errorf("setting the data aside for a recovery: %w", err)
	}
	r.SetAside = true
	return n.writeRecovery(r)
}

// recoverCluster finishes a recovery before raft starts. A peers.json is an operator's order to keep this server.
func (n *Node) recoverCluster() error {
	path := filepath.Join(n.folder.Dir, "peers.json")
	self := raft.Server{ID: n.self.ID, Address: n.self.Address}
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return n.finishRecovery(self)
	}
	if err == nil {
		self, err = n.readPeers(text)
	}
	if err == nil && (n.recovery == nil || n.recovery.Done) {
		from := cmp.Or(n.monitor.Standing().Identity, n.options.Cluster)
		order := operator.Recovery{Keep: self.ID, From: from, Identity: metadata.Recovered(from), Join: cmp.Or(n.options.GossipAddress, n.port.address)}
		n.recovery = &recovery{Format: format, Recovery: order, ID: self.ID, Time: time.Now().UTC()}
	}
	if err == nil {
		err = n.finishRecovery(self)
	}
	if err != nil {
		return fmt.Errorf("recovering from %s: %w", path, err)
	}
	n.log.Warn("recovered from peers.json; the other servers must join with empty folders", "id", self.ID, "address", self.Address)
	return errors.Join(os.Remove(path), durable.Sync(n.folder.Dir)) // or the next restart would undo every change since
}

func (n *Node) finishRecovery(self raft.Server) error {
	r, f := n.recovery, n.folder
	if r == nil || r.Done {
		return nil
	}
	if r.Keep != r.ID {
		if err := n.monitor.SetIdentity(r.Identity); err != nil {
			return err
		}
		n.log.Warn("this server joins the recovered cluster with no data", "kept", r.Keep, "old_data", filepath.Join(f.Dir, r.aside()))
	} else if err := n.becomeClusterOfOne(self); err != nil {
		return err
	}
	r.Done = true
	return n.writeRecovery(r)
}

func (n *Node) becomeClusterOfOne(self raft.Server) error {
	r, f := n.recovery, n.folder
	if n.options.Logs == nil && n.options.Snapshots == nil {
		if err := f.CopyAside(r.aside()); err != nil {
			return fmt.Errorf("copying the data before a recovery: %w", err)
		}
	}
	if err := raft.RecoverCluster(n.options.Raft, n.fsm, f.Logs, f.Stable, f.Snapshots, n.monitor.Transport(), raft.Configuration{Servers: []raft.Server{self}}); err != nil {
		return err
	}
	snapshots, err := f.Snapshots.List()
	if err != nil {
		return err
	}
	term, _ := f.Stable.GetUint64([]byte("CurrentTerm")) // it only places an event
	r.Index, r.Term = snapshots[0].Index, term
	n.log.Warn("this server is now a cluster of its own", "identity", r.Identity, "last_index", r.Index)
	return n.monitor.Recovered(r.Identity)
}

// recordRecovery records the same event at each start, so that a crash cannot lose it. The history keeps one.
func (n *Node) recordRecovery() {
	if r := n.recovery; r != nil && r.Keep == r.ID {
		n.operator.Record(operator.Event{
			Kind: operator.EventRecovery, Time: r.Time, Term: r.Term + 1, Index: r.Index + 1, Servers: []raft.ServerID{r.Keep},
			Summary: fmt.Sprintf("the cluster is recovered from %s alone", r.Keep),
			Reason:  fmt.Sprintf("writes from index %d on may be missing; its identity was %s, and is now %s", r.Index+1, cmp.Or(r.From, "not set"), r.Identity),
		})
	}
}

func recoveredFrom(identity, cluster string) bool {
	return identity != cluster && metadata.Unrecovered(identity) == metadata.Unrecovered(cluster)
}

// learnRecoveredName lets an empty server join a cluster that has been recovered, whose identity is no longer Options.Cluster.
func (n *Node) learnRecoveredName(ctx context.Context) {
	o := &n.options
	for n.raft.LastIndex() == 0 && signal.Sleep(ctx, time.Second) {
		addresses := slices.Clone(o.Join)
		if o.Delegate != nil {
			listed, _ := o.Delegate.KnownServers(ctx) // it is asked again
			for _, s := range listed {
				addresses = append(addresses, n.members.addressOf(s))
			}
		}
		for _, address := range addresses {
			s, err := n.ask(ctx, "http://"+address, "")
			if own := n.monitor.Standing().Identity; err == nil && own == o.Cluster && recoveredFrom(s.Cluster, own) && n.raft.LastIndex() == 0 {
				err = errors.Join(n.monitor.Rename(own, s.Cluster), n.monitor.SetIdentity(s.Cluster))
				n.log.Info("the cluster has been recovered, and this server takes its new identity", "identity", s.Cluster, "error", err)
			}
		}
	}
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
