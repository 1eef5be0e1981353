package main

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/node"
)

const (
	keyPrefix        = "/kv/"
	maxKey, maxValue = 1 << 10, 1 << 20
)

// keyHandler checks a request on the server that gets it, and has the leader perform it.
func keyHandler(n *node.Node, values *fsm) http.Handler {
	onLeader := http.MaxBytesHandler(n.OnLeader("kv", func(w http.ResponseWriter, r *http.Request) error {
		return perform(w, r, n.Raft(), values)
	}), maxValue)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch key := strings.TrimPrefix(r.URL.Path, keyPrefix); {
		case r.Method != http.MethodGet && r.Method != http.MethodPut && r.Method != http.MethodDelete:
			w.Header().Set("Allow", "GET, PUT, DELETE")
			http.Error(w, "use GET, PUT or DELETE", http.StatusMethodNotAllowed)
		case key == "" || len(key) > maxKey || !utf8.ValidString(key):
			http.Error(w, "a key is 1 to 1024 bytes of UTF-8", http.StatusBadRequest)
		default:
			onLeader.ServeHTTP(w, r)
		}
	})
}

func perform(w http.ResponseWriter, r *http.Request, leader *raft.Raft, values *fsm) (err error) {
	c := command{Op: opDelete, entry: entry{Key: strings.TrimPrefix(r.URL.Path, keyPrefix)}}
	switch r.Method {
	case http.MethodGet:
		return read(r.Context(), w, c.Key, leader, values)
	case http.MethodPut:
		c.Op = opPut
		c.Value, _ = io.ReadAll(r.Body) // node has it in memory
	}
	if _, err = apply(r.Context(), leader, c); err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

func read(ctx context.Context, w http.ResponseWriter, key string, leader *raft.Raft, values *fsm) error {
	// A barrier proves that this server still leads, and that its FSM has every earlier write.
	if err := node.Await(ctx, leader.Barrier(time.Second)); err != nil {
		return err
	}
	if value, found := values.get(key); found {
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		_, _ = w.Write(value) // the client has gone
	} else {
		http.Error(w, "no such key", http.StatusNotFound)
	}
	return nil
}

// apply commits a command on the leader, and reports whether it took effect.
func apply(ctx context.Context, leader *raft.Raft, c command) (bool, error) {
	c.Format = format
	data, err := json.Marshal(c)
	if err != nil {
		return false, err
	}
	future := leader.Apply(data, time.Second)
	if err := node.Await(ctx, future); err != nil {
		return false, err
	}
	return future.Response().(bool), nil
}
