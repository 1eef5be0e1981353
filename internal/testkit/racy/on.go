//go:build race

package racy

// Detector is true if the race detector is on.
const Detector = true
