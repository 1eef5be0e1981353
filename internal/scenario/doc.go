// Package scenario has the tests of the root package that need only its public API. Most run real
// raft in virtual time, on testing/cluster.
package scenario
