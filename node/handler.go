package node

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/delegate/joins"
	"github.com/autopilot/autopilot/metrics"
	"github.com/autopilot/autopilot/operator"
)

// Handler serves the operator API, the status page at /ui, /metrics, POST /leave, and the probes /livez and /readyz.
// Mount it at "/" of a server of your own, or under a prefix with http.StripPrefix.
//
// Changes need the token. With a Secret or TLS, so does everything else but the probes and the page's own files.
func (n *Node) Handler() http.Handler { return n.handler }

// Protect lets through the callers that may read from Handler: anybody without a Secret or TLS, and otherwise those
// with the token. It also keeps out the web pages of other sites.
func (n *Node) Protect(h http.Handler) http.Handler { return n.checkHost(n.guard(false, h)) }

func (n *Node) routes() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(n.pilot, ""))

	guarded := http.NewServeMux()
	guarded.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", "ui") // relative, so that it works under any prefix
		w.WriteHeader(http.StatusFound)
	})
	guarded.Handle("GET /metrics", n.guard(false, promhttp.HandlerFor(registry, promhttp.HandlerOpts{})))
	guarded.Handle("GET /standing", n.guard(false, http.HandlerFunc(n.serveStanding)))
	guarded.Handle("POST /leave", n.guard(true, http.HandlerFunc(n.serveLeave)))
	guarded.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancel(r.Context()) // a long poll must not hold up the application's shutdown
		defer cancel()
		defer context.AfterFunc(n.life, cancel)()
		n.operator.ServeHTTP(w, r.WithContext(ctx))
	})

	mux := http.NewServeMux()
	mux.Handle("/", n.checkHost(guarded))
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, _ *http.Request) {
		if n.life.Err() != nil {
			reply(w, http.StatusServiceUnavailable, "it has shut down")
		} else {
			reply(w, http.StatusOK, "alive")
		}
	})
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := n.Ready(); err != nil {
			reply(w, http.StatusServiceUnavailable, "not ready: "+err.Error())
		} else {
			reply(w, http.StatusOK, "ready")
		}
	})
	return mux
}

// reply sends one line of plain text.
func reply(w http.ResponseWriter, status int, text string) { http.Error(w, text, status) }

type connKey struct{}

// connOf returns nil unless the request has come to node's own port.
func connOf(r *http.Request) *conn {
	c, _ := r.Context().Value(connKey{}).(*conn)
	return c
}

// peerServer serves the other servers on node's own port.
func (n *Node) peerServer() *http.Server {
	mux := http.NewServeMux()
	mux.Handle("/", n.handler)
	mux.Handle(stagingRoute, n.checkHost(n.staging))
	if n.members.joiner != nil {
		mux.Handle(joins.Route, n.checkHost(n.members.joiner))
	}
	forwarded := n.checkHost(http.HandlerFunc(n.serveForwarded))
	return &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get(handlerHeader) != "" { // past the mux, which would redirect a path with // or .. in it
				forwarded.ServeHTTP(w, r)
			} else {
				mux.ServeHTTP(w, r)
			}
		}),
		ConnContext:       func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		ReadHeaderTimeout: greetingTimeout, IdleTimeout: 2 * time.Minute, ErrorLog: n.httpLog,
	}
}

// authorize is the operator API's Authorizer.
func (n *Node) authorize(r *http.Request, token string, change bool) bool {
	var allowed bool
	if own := n.options.Authorize; own != nil {
		allowed = own(r, token, change)
	} else {
		allowed = operator.TokenForChanges(n.options.Token)(r, token, change || !n.port.sendsPlain)
	}
	// Another server has checked its own caller, perhaps by a certificate that cannot be passed on. A port that takes
	// plain connections gives all data to whoever speaks raft, so a read needs no token there.
	c := connOf(r)
	return allowed || c != nil && (c.encrypted || !change)
}

var sameOrigin = http.NewCrossOriginProtection()

func (n *Node) guard(change bool, h http.Handler) http.Handler {
	return sameOrigin.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if !strings.EqualFold(scheme, "Bearer") {
			token = ""
		}
		if n.authorize(r, strings.TrimSpace(token), change) {
			h.ServeHTTP(w, r)
		} else {
			reply(w, http.StatusForbidden, "permission denied: this needs the header Authorization: Bearer, with the servers' token")
		}
	}))
}

// checkHost keeps out a web page whose own name has been made to resolve to loopback. A browser lets it read the answers.
func (n *Node) checkHost(h http.Handler) http.Handler {
	known := slices.Concat(n.options.Hosts, []string{"localhost", hostOf(n.port.address)})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
		host := strings.TrimSuffix((&url.URL{Host: r.Host}).Hostname(), ".")
		_, notIP := netip.ParseAddr(host)
		if c := connOf(r); local == nil || !local.IP.IsLoopback() || c != nil && c.encrypted || host == "" || notIP == nil ||
			slices.ContainsFunc(known, func(name string) bool { return strings.EqualFold(strings.TrimSuffix(name, "."), host) }) {
			h.ServeHTTP(w, r)
			return
		}
		reply(w, http.StatusMisdirectedRequest, fmt.Sprintf("on loopback this server does not answer to the host %q; use its IP address or localhost, or add that name to its hosts", host))
	})
}

func (n *Node) serveLeave(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), 10*time.Second)
	defer cancel()
	switch err := n.Leave(ctx); {
	case err == nil:
		reply(w, http.StatusOK, "it has been removed, and can be stopped")
	case errors.Is(err, errStillMember):
		reply(w, http.StatusAccepted, errStillMember.Error())
	default:
		reply(w, http.StatusConflict, "it cannot leave: "+err.Error())
	}
}

// Ready returns nil if this server is fit for clients, and otherwise the reason. It speaks for this server alone, so
// that one server's trouble does not take all out of service.
func (n *Node) Ready() error {
	const backlog = 1000 // entries
	// A server that stores nothing cannot tell that it is behind. The leader can, and knows whether all are.
	unfit, reason := n.feed.Unfit(n.self.ID)
	switch _, leader := n.raft.LeaderWithID(); {
	case n.stopping.Load():
		return errors.New("it is shutting down")
	case len(n.pilot.Members()) == 0:
		return errors.New("it is not part of a cluster yet")
	case n.left.Load() && !n.isMember():
		return errors.New("it has left, and has been removed from the cluster")
	case n.left.Load():
		return errors.New("it has left, and waits to be removed")
	case !n.isMember():
		return errors.New("it is not in raft's configuration: it has been removed, or has not been added yet")
	case leader == "":
		return errors.New("no leader is in touch with it: there is none, or this server is cut off or has been removed")
	case unfit:
		return errors.New(reason)
	case n.raft.AppliedIndex()+backlog < n.raft.CommitIndex(), n.raft.LastIndex()+backlog < storedByMajority(n.Status().State):
		return errors.New("it is catching up")
	}
	return nil
}

// storedByMajority returns the last index that a majority of the voters had in a leader's State, if there is one.
func storedByMajority(s *autopilot.State) uint64 {
	if s == nil {
		return 0
	}
	var indexes []uint64
	for _, srv := range s.Servers {
		if srv.Suffrage == autopilot.Voter {
			indexes = append(indexes, srv.LastIndex)
		}
	}
	if len(indexes) == 0 {
		return 0
	}
	slices.Sort(indexes)
	return indexes[(len(indexes)-1)/2]
}
