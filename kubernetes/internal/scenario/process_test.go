//go:build linux

package scenario

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A process dies with the tests, however they end.
type process struct {
	cmd  *exec.Cmd
	log  string
	done chan struct{}
}

// startProcess passes on nothing of the environment but PATH, so that no kubeconfig, service account
// or proxy can lead away from loopback.
func startProcess(log string, env []string, name string, args ...string) (*process, error) {
	output, err := os.Create(log)
	if err != nil {
		return nil, err
	}
	defer output.Close()
	p := &process{cmd: exec.Command(name, args...), log: log, done: make(chan struct{})}
	p.cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "HOME=" + plane.dir}, env...)
	p.cmd.Dir, p.cmd.Stdout, p.cmd.Stderr = filepath.Dir(log), output, output
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(p.done)
		_ = p.cmd.Wait() // ProcessState has the result
	}()
	return p, nil
}

func (p *process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // it may have ended
	<-p.done
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

func (p *process) tail() string {
	text := p.output()
	return text[max(0, len(text)-3000):]
}

// Linux answers at all of 127.0.0.0/8. So each pod has an IP of its own and the manifest's ports, and
// two runs of the tests at once hardly ever meet.
var (
	network = fmt.Sprint("127.", 16+rand.IntN(224))
	subnet  = 4 + 4*rand.IntN(60)
	usedIPs atomic.Int32
)

func serviceRange() string { return fmt.Sprintf("%s.%d.0/24", network, subnet) }

func nextIP() string {
	n := int(usedIPs.Add(1))
	return fmt.Sprintf("%s.%d.%d", network, subnet+1+n/250%3, 1+n%250)
}

// pause reports whether ctx has outlasted the time between two looks.
func pause(ctx context.Context) bool {
	select {
	case <-time.After(200 * time.Millisecond):
		return true
	case <-ctx.Done():
		return false
	}
}

// A forwarder passes each connection to the first of its targets that takes it.
type forwarder struct {
	address string

	mu    sync.Mutex
	cut   bool
	conns []net.Conn
}

func forward(t *testing.T, address string, targets func() []string) *forwarder {
	host, _, _ := net.SplitHostPort(address)
	require.True(t, net.ParseIP(host).IsLoopback(), address)
	l, err := net.Listen("tcp", address)
	require.NoError(t, err)
	f := &forwarder{address: l.Addr().String()}
	t.Cleanup(func() { l.Close(); f.setCut(true) })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			go f.pass(conn, targets())
		}
	}()
	return f
}

func (f *forwarder) pass(from net.Conn, targets []string) {
	defer from.Close()
	f.mu.Lock()
	cut := f.cut
	f.conns = append(f.conns, from)
	f.mu.Unlock()
	if cut {
		return
	}
	for _, target := range targets {
		if to, err := net.Dial("tcp", target); err == nil {
			go func() { _, _ = io.Copy(to, from); to.Close() }()
			_, _ = io.Copy(from, to)
			return
		}
	}
}

// setCut ends the connections that are open and, while cut is true, every new one.
func (f *forwarder) setCut(cut bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, conn := range f.conns {
		conn.Close()
	}
	f.cut, f.conns = cut, nil
}
