package main

import (
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"time"

	"github.com/hashicorp/raft"
)

func (s *server) routes(operator http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", operator)
	mux.HandleFunc("GET /kv/{key}", s.serveKey)
	mux.HandleFunc("PUT /kv/{key}", s.serveKey)
	mux.HandleFunc("GET /livez", func(http.ResponseWriter, *http.Request) {})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if _, leader := s.raft.LeaderWithID(); leader == "" {
			http.Error(w, "no leader is in touch", http.StatusServiceUnavailable)
		}
	})
	return mux
}

// A command is an entry of the log. Reads go through the log too, which is the simplest way to be linearizable.
type command struct {
	Key   string
	Value []byte
	Put   bool
}

func (s *server) serveKey(w http.ResponseWriter, r *http.Request) {
	value, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<20))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	entry, _ := json.Marshal(command{url.PathEscape(r.PathValue("key")), value, r.Method == http.MethodPut}) // JSON keeps only UTF-8
	applied := s.raft.Apply(entry, 5*time.Second)
	if err := applied.Error(); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
	} else if value, found := applied.Response().([]byte); found {
		w.Header().Set("Content-Type", "application/octet-stream")
		_, _ = w.Write(value) // the client has gone
	} else {
		http.NotFound(w, r)
	}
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
