// Package sample has handlers whose JSON is hard to tell from their source.
package sample

import (
	"encoding/json"
	"net"
	"net/http"
	"time"
)

type left struct {
	Shadowed, Tie int
	Tagged        bool `json:"Wins"`
}

type right struct {
	Tie, Wins int
	Promoted  []byte
}

type wrapped struct{ n float64 }

func (w wrapped) MarshalJSON() ([]byte, error) { return json.Marshal(struct{ N float64 }{w.n}) }

type everything struct {
	left
	*right
	Shadowed string
	Skipped  int `json:"-"`
	hidden   int
	Text     net.IP
	Times    map[string][]time.Time `json:"times,omitempty"`
	Wrapped  *wrapped
}

func send[T any](w http.ResponseWriter, body T) { _ = json.NewEncoder(w).Encode(body) }

func envelop[T any](w http.ResponseWriter, data T) { send(w, map[string]T{"data": data}) }

func full(w http.ResponseWriter, _ *http.Request) {
	envelop(w, everything{right: &right{Promoted: []byte("x")}, Times: map[string][]time.Time{"*": {{}}}, Wrapped: &wrapped{0.5}})
}

func refuse(w http.ResponseWriter) { send(w, map[string]string{"error": "no"}) }

func either(w http.ResponseWriter, r *http.Request) {
	switch query := r.URL.Query(); {
	case query.Has("short"):
		send(w, struct{ A int }{})
	case len(query["long"]) > 0:
		send(w, struct{ A, B int }{})
	default:
		refuse(w)
	}
}

// Mux serves the handlers.
func Mux() *http.ServeMux {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /full", full)
	for pattern, serve := range map[string]http.HandlerFunc{"GET /either": either} {
		mux.Handle(pattern, serve)
	}
	return mux
}
