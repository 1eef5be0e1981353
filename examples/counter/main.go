// Counter is a whole replicated service: a number that any server adds to or reads.
//
//	counter -dir data/1 -address 127.0.0.1:7001 -http 127.0.0.1:8001 -join 127.0.0.1:7001,127.0.0.1:7002,127.0.0.1:7003
//	curl -X POST 127.0.0.1:8001/count
//
// Start three in that way. Beyond loopback, give each the same $COUNTER_SECRET and $AUTOPILOT_TOKEN.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/node"
)

// A counter is the raft.FSM. Every entry adds one.
type counter struct{ atomic.Int64 }

func (c *counter) Apply(*raft.Log) any { return c.Add(1) }

func (c *counter) Snapshot() (raft.FSMSnapshot, error) { return snapshot(c.Load()), nil }

func (c *counter) Restore(from io.ReadCloser) error {
	var count int64
	_, err := fmt.Fscan(from, &count)
	if err == nil {
		c.Store(count)
	}
	return err
}

type snapshot int64

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	_, err := fmt.Fprintln(sink, s)
	return err // raft closes the sink, or cancels it after an error
}

func (snapshot) Release() {}

func main() {
	id := flag.String("id", "", "this server's name; the default is made up and kept in its folder")
	dir := flag.String("dir", "data", "the folder for this server's state")
	address := flag.String("address", "127.0.0.1:7001", "where the other servers reach this one")
	clients := flag.String("http", "127.0.0.1:8001", "where to listen for clients and operators")
	join := flag.String("join", "127.0.0.1:7001", "the addresses of some servers, with commas")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	if err := run(ctx, raft.ServerID(*id), *dir, *address, *clients, strings.Split(*join, ",")); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, id raft.ServerID, dir, address, clients string, seeds []string) error {
	count, secret := new(counter), []byte(os.Getenv("COUNTER_SECRET"))
	n, err := node.Start(ctx, node.Options{ID: id, Dir: dir, FSM: count, Address: address, Join: seeds, Expect: 3, Secret: secret})
	if err != nil {
		return err
	}

	mux := http.NewServeMux()
	mux.Handle("/", n.Handler())
	mux.Handle("POST /count", n.Protect(n.OnLeader("add", func(w http.ResponseWriter, r *http.Request) error {
		added := n.Raft().Apply(nil, time.Second)
		err := node.Await(r.Context(), added)
		if err == nil {
			_, _ = fmt.Fprintln(w, added.Response())
		}
		return err
	})))
	mux.Handle("GET /count", n.Protect(n.OnLeader("read", func(w http.ResponseWriter, r *http.Request) error {
		// A barrier shows that this server still leads, and that its FSM has every earlier write.
		err := node.Await(r.Context(), n.Raft().Barrier(time.Second))
		if err == nil {
			_, _ = fmt.Fprintln(w, count.Load())
		}
		return err
	})))

	web := &http.Server{Addr: clients, Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- web.ListenAndServe() }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	case <-n.Done():
	}
	return errors.Join(err, n.Close(ctx), web.Close())
}
