package main

import (
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/node"
)

func routes(n *node.Node) http.Handler {
	keys := n.Protect(http.MaxBytesHandler(n.OnLeader("kv", func(w http.ResponseWriter, r *http.Request) error { return serveKey(w, r, n.Raft()) }), 1<<20))
	mux := http.NewServeMux()
	mux.Handle("/", n.Handler())
	mux.Handle("GET /kv/{key}", keys)
	mux.Handle("PUT /kv/{key}", keys)
	return mux
}

// A command is an entry of the log. Reads go through the log too, which is the simplest way to be linearizable.
type command struct {
	Key   string
	Value []byte
	Put   bool
}

func serveKey(w http.ResponseWriter, r *http.Request, leader *raft.Raft) error {
	value, _ := io.ReadAll(r.Body)                                // node has it in memory
	key := url.PathEscape(strings.TrimPrefix(r.URL.Path, "/kv/")) // JSON keeps only UTF-8
	entry, _ := json.Marshal(command{key, value, r.Method == http.MethodPut})
	applied := leader.Apply(entry, time.Second)
	if err := node.Await(r.Context(), applied); err != nil {
		return err
	}
	if value, found := applied.Response().([]byte); found {
		w.Header().Set("Content-Type", "application/octet-stream")
		_, _ = w.Write(value) // the client has gone
	} else {
		http.NotFound(w, r)
	}
	return nil
}

// values is the FSM. Raft calls it from one goroutine, so it needs no lock.
type values map[string][]byte

func (v *values) Apply(entry *raft.Log) any {
	var c command
	if err := json.Unmarshal(entry.Data, &c); err != nil {
		panic(err) // to skip an entry would let the servers differ
	}
	if c.Put {
		(*v)[c.Key] = c.Value
	}
	if value, found := (*v)[c.Key]; found {
		return value
	}
	return nil
}

func (v *values) Snapshot() (raft.FSMSnapshot, error) {
	text, err := json.Marshal(v)
	return snapshot(text), err
}

func (v *values) Restore(from io.ReadCloser) error {
	clear(*v)
	return json.NewDecoder(from).Decode(v)
}

type snapshot []byte

func (s snapshot) Persist(sink raft.SnapshotSink) error {
	if _, err := sink.Write(s); err != nil {
		return err
	}
	return sink.Close()
}

func (snapshot) Release() {}
