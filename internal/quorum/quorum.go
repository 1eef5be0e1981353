// Package quorum is raft's arithmetic of majorities.
package quorum

// Majority returns how many of so many voters elect a leader and commit an entry.
func Majority(voters int) int { return voters/2 + 1 }

// Tolerance returns how many of the working voters can be lost with a majority left. It is negative
// if they are no majority as it is.
func Tolerance(voters, working int) int { return working - Majority(voters) }
