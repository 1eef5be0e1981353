// Package quorum is raft's arithmetic of majorities.
package quorum

import (
	"strings"

	"github.com/hashicorp/raft"
)

// Majority returns how many of so many voters elect a leader and commit an entry.
func Majority(voters int) int { return voters/2 + 1 }

// Tolerance returns how many of the working voters can be lost with a majority left. It is negative
// if they are no majority as it is.
func Tolerance(voters, working int) int { return working - Majority(voters) }

// List names servers in a message, as "a, b, c".
func List(ids []raft.ServerID) string {
	names := make([]string, len(ids))
	for i, id := range ids {
		names[i] = string(id)
	}
	return strings.Join(names, ", ")
}
