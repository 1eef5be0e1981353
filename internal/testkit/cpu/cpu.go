//go:build unix

// Package cpu tells benchmarks how much the process has computed, which a busy machine changes far
// less than the time that passes.
package cpu

import (
	"syscall"
	"time"
)

// Used returns the time that all of the process's threads have run for, in it and in the kernel.
func Used() time.Duration {
	var u syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &u) // it fails only for a bad argument
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}
