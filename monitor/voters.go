package monitor

import (
	"slices"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/raftops"
)

// A voterLog follows who votes, by the configurations in raft's log and in the snapshots that it is sent.
// Raft tells its transport nothing of that, and tells nobody who voted before the last change.
type voterLog struct {
	meta *metadata.Store

	mu      sync.Mutex
	known   metadata.Voters
	changed bool // by raft, since it started
}

// load starts from what was last saved, and reads the entries since. Raft does not start on a store that fails.
func (v *voterLog) load(logs raft.LogStore) {
	first, _ := logs.FirstIndex()
	last, _ := logs.LastIndex()
	saved := v.meta.Record().Voters
	v.mu.Lock()
	defer v.mu.Unlock()
	v.known = saved
	if v.known.Through+1 < first { // raft has compacted the log without this Monitor
		v.known = metadata.Voters{Through: first - 1}
	}
	// A log may have a gap before a snapshot, so it is read from its end.
	var found []raft.Log
	for i := last; i > v.known.Through; i-- {
		var entry raft.Log
		if logs.GetLog(i, &entry) != nil {
			v.known.Sets = nil
			break
		}
		if entry.Type == raft.LogConfiguration {
			found = append(found, entry)
		}
	}
	for _, entry := range slices.Backward(found) {
		v.add(entry.Index, entry.Data)
	}
	v.known.Through, v.changed = max(v.known.Through, last), false
}

func (v *voterLog) add(index uint64, configuration []byte) {
	sets, ids := v.known.Sets, sortedVoters(raft.DecodeConfiguration(configuration).Servers)
	if n := len(sets); n == 0 || !slices.Equal(sets[n-1].IDs, ids) {
		v.known.Sets = append(slices.Clone(sets[max(0, n-1):]), metadata.VoterSet{Index: index, IDs: ids})
		v.changed = true
	}
}

// overwrite is told of the first index that raft is about to write, and forgets what that replaces.
func (v *voterLog) overwrite(index uint64) error {
	v.mu.Lock()
	if index > v.known.Through {
		v.mu.Unlock()
		return nil
	}
	v.known.Sets = slices.DeleteFunc(slices.Clone(v.known.Sets), func(s metadata.VoterSet) bool { return s.Index >= index })
	v.known.Through, v.changed = index-1, true
	v.mu.Unlock()
	if index > v.meta.Record().Voters.Through {
		return nil
	}
	return v.save()
}

// stored is told of the entries that raft has written.
func (v *voterLog) stored(entries []*raft.Log) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, entry := range entries {
		if entry.Type == raft.LogConfiguration {
			v.add(entry.Index, entry.Data)
		}
		v.known.Through = entry.Index
	}
}

// installed is told of a snapshot that raft has taken from a leader.
func (v *voterLog) installed(req *raft.InstallSnapshotRequest) error {
	v.mu.Lock()
	v.known = metadata.Voters{Through: req.LastLogIndex}
	if len(req.Configuration) > 0 {
		v.add(req.ConfigurationIndex, req.Configuration)
	}
	v.mu.Unlock()
	return v.save()
}

// correct takes raft's word for the voters that it started with. They may be those of a snapshot that this
// Monitor never saw, as after an upgrade or raft.RecoverCluster.
func (v *voterLog) correct(members []raft.Server) {
	v.mu.Lock()
	defer v.mu.Unlock()
	ids, sets := sortedVoters(members), v.known.Sets
	if len(ids) > 0 && (len(sets) == 0 || !v.changed && !slices.Equal(sets[len(sets)-1].IDs, ids)) {
		v.known.Sets = []metadata.VoterSet{{IDs: ids}}
	}
}

// committed is told of this server's commit index as leader. The voters before a change matter only until then.
func (v *voterLog) committed(index uint64) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if sets := v.known.Sets; len(sets) > 1 && index >= sets[1].Index {
		v.known.Sets = sets[1:]
		go func() { _ = v.save() }() // an append must not wait for it, and without it an election only needs more votes
	}
}

func (v *voterLog) save() error {
	return v.meta.Update(func(r *metadata.Record) {
		v.mu.Lock()
		defer v.mu.Unlock()
		r.Voters = v.known
	})
}

// lastIndex returns that of the last entry that raft has stored.
func (v *voterLog) lastIndex() uint64 {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.known.Through
}

// An electorate is the servers whose votes could elect a leader.
type electorate struct {
	voters []raft.ServerID // none if they are not known
	// before has the voters before the last change, unless that is known to be committed. Servers that lack the
	// change still go by them.
	before []raft.ServerID
}

func (m *Monitor) electorate() electorate {
	var sets []metadata.VoterSet
	if d := m.watchedDisk(); d != nil {
		d.voters.mu.Lock()
		sets = d.voters.known.Sets
		d.voters.mu.Unlock()
	}
	switch len(sets) {
	case 0:
		return electorate{voters: sortedVoters(m.members())}
	case 1:
		return electorate{voters: sets[0].IDs}
	default:
		return electorate{voters: sets[1].IDs, before: sets[0].IDs}
	}
}

// hasMajority reports whether a majority of the voters meets a condition.
func (e electorate) hasMajority(met func(raft.ServerID) bool) bool {
	return countOf(e.voters, met) >= quorum.Majority(len(e.voters))
}

// blocksElections reports whether no leader can be elected without one of the servers that meet a condition.
// Half of the voters are enough for that, but not while the others may go by different voters.
func (e electorate) blocksElections(met func(raft.ServerID) bool) bool {
	return e.hasMajority(met) || 2*countOf(e.voters, met) >= len(e.voters) && 2*countOf(e.before, met) >= len(e.before)
}

func countOf(ids []raft.ServerID, met func(raft.ServerID) bool) (n int) {
	for _, id := range ids {
		if met(id) {
			n++
		}
	}
	return n
}

func sortedVoters(members []raft.Server) []raft.ServerID {
	return slices.Sorted(slices.Values(raftops.Voters(members)))
}
