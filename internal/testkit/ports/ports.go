// Package ports gives tests loopback addresses that stay free while a server restarts. A port that the
// system has chosen may go to any other socket meanwhile.
package ports

import (
	"fmt"
	"net"
	"sync/atomic"
)

// A Range is 4,000 ports from First on. Keep it below 32768, where the system's own choices begin, and
// give each package another, as they are tested at the same time.
type Range struct {
	First uint32
	used  atomic.Uint32
}

// Next returns an address at which nothing listens.
func (r *Range) Next() string {
	const size = 4000
	for range size {
		address := fmt.Sprint("127.0.0.1:", r.First+r.used.Add(1)%size)
		if l, err := net.Listen("tcp", address); err == nil && l.Close() == nil {
			return address
		}
	}
	return "127.0.0.1:0"
}
