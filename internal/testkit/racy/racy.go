// Package racy keeps a data race inside raft v1.7.3 from failing tests. When a member's address
// changes while raft is replicating to it, raft reads that member's record without its lock, in
// pipelineSend and updateLastAppended. It uses only the ID, which stays the same, or logs the record.
package racy

// Skip skips a test that readdresses such a member, if the race detector is on. CI also runs these
// tests without it.
func Skip(t interface{ Skip(...any) }) {
	if Detector {
		t.Skip("raft v1.7.3 races with itself here; run this test without -race")
	}
}
