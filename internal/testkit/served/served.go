// Package served puts the operator handler in front of each node of a test cluster, on loopback.
package served

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

// Servers are the HTTP servers of a cluster's nodes.
type Servers struct {
	t       cluster.TB
	options operator.Options
	ctx     context.Context // of the Handlers' Run
	end     context.CancelFunc
	running sync.WaitGroup

	servers sync.Map // of *httptest.Server, by ID
	hung    sync.Map // has the IDs given to Hang
}

// Serve starts a server for each node that the cluster has now. It fills in the ID, the Store and the URL.
func Serve(t cluster.TB, c *cluster.Cluster, o operator.Options) *Servers {
	t.Helper()
	nodes := new(Servers)
	o.Store = c.List
	o.URL = func(id raft.ServerID) (string, error) {
		if _, known := nodes.servers.Load(id); !known {
			return "", fmt.Errorf("%q has no HTTP server", id)
		}
		return nodes.Of(id).URL, nil
	}
	nodes.t, nodes.options = t, o
	nodes.ctx, nodes.end = context.WithCancel(context.Background())
	for _, n := range c.Nodes() {
		nodes.Start(n)
	}
	return nodes
}

// Start starts a server for a node that has come since.
func (n *Servers) Start(node *cluster.Node) {
	n.t.Helper()
	o := n.options
	o.ID = node.ID
	h, err := operator.NewHandler(node.Autopilot, o)
	if err != nil {
		n.t.Fatalf("serving %s: %v", node.ID, err)
	}
	n.servers.Store(node.ID, httptest.NewServer(n.unlessHung(node.ID, h)))
	n.running.Go(func() { h.Run(n.ctx) })
	n.t.Cleanup(func() { n.end(); n.running.Wait(); n.Stop(node.ID) }) // no server then waits for another's poll
}

// Of returns the server of a node.
func (n *Servers) Of(id raft.ServerID) *httptest.Server {
	server, _ := n.servers.Load(id)
	return server.(*httptest.Server)
}

// Stop ends a node's server and the requests that it is serving.
func (n *Servers) Stop(id raft.ServerID) {
	n.Of(id).CloseClientConnections()
	n.Of(id).Close()
}

// Hang has a node's server take requests and answer none, while its raft goes on.
func (n *Servers) Hang(id raft.ServerID) { n.hung.Store(id, true) }

// Mend has a hung server answer new requests.
func (n *Servers) Mend(id raft.ServerID) { n.hung.Delete(id) }

func (n *Servers) unlessHung(id raft.ServerID, h http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, hung := n.hung.Load(id); !hung {
			h.ServeHTTP(w, r)
			return
		}
		_, _ = io.Copy(io.Discard, r.Body) // only then does the server notice that a client has gone
		<-r.Context().Done()
	})
}
