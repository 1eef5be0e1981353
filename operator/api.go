package operator

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/clusterfile"
	"github.com/autopilot/autopilot/internal/cas"
	"github.com/autopilot/autopilot/internal/document"
)

// ErrConfigChanged means that a compare-and-set found another index, and changed nothing.
var ErrConfigChanged = cas.ErrChanged

// StoredConfig is the Config with its index for compare-and-set.
type StoredConfig struct {
	Config autopilot.Config `json:"config"`
	Index  uint64           `json:"index"`
}

// Verdict says whether servers can be stopped.
type Verdict struct {
	Safe   bool   `json:"safe"`
	Reason string `json:"reason"`
}

// apiError is the body of a refusal.
type apiError struct {
	Message string          `json:"error"`
	Code    string          `json:"code,omitempty"`
	Hold    *autopilot.Hold `json:"hold,omitempty"`
}

// codes name the errors that a client acts on, so that the messages are free to change.
var codes = map[string]error{
	"config-changed": ErrConfigChanged, "unknown-server": autopilot.ErrUnknownServer, "cannot-add": autopilot.ErrCannotAdd,
}

func refuseAPI(x exchange, status int, err error) {
	body := apiError{Message: err.Error()}
	for code, known := range codes {
		if errors.Is(err, known) {
			body.Code = code
		}
	}
	if h := new(autopilot.Hold); errors.As(err, h) {
		body.Hold = h
	}
	_ = reply(x, status, body)
}

func (h *Handler) routeAPI() {
	for route, serve := range map[string]func(exchange) error{
		"GET /v1/autopilot/state?after&wait&local":               h.getState,
		"GET /v1/autopilot/config?local":                         h.getConfig,
		"PATCH /v1/autopilot/config?cas":                         h.patchConfig,
		"GET /v1/autopilot/forecast?stop&stay_listed&add&config": h.getForecast,
		"GET /v1/autopilot/check?stop":                           h.getCheck,
		"POST /v1/autopilot/drain?id":                            h.editList("drain", drained, true),
		"POST /v1/autopilot/undrain?id":                          h.undrain,
		"POST /v1/autopilot/retire?id":                           h.editList("retire", retired, true),
		"POST /v1/autopilot/unretire?id":                         h.editList("unretire", retired, false),
		"POST /v1/autopilot/reserve?id&for&holder":               h.reserve,
		"POST /v1/autopilot/release?id":                          h.release,
		"POST /v1/autopilot/pause":                               h.setPaused(true),
		"POST /v1/autopilot/resume":                              h.setPaused(false),
		"POST /v1/autopilot/remove?id":                           h.remove,
		"POST /v1/autopilot/transfer?id":                         h.transfer,
	} {
		route, parameters, _ := strings.Cut(route, "?")
		h.handle(route, refuseAPI, func(x exchange) error {
			if err := checkRequest(x, strings.Split(parameters, "&")); err != nil {
				return err
			}
			return serve(x)
		})
	}
}

// checkRequest refuses what a route would ignore. A mistyped or misplaced ID would otherwise count
// as none, and to stop no server is always safe.
func checkRequest(x exchange, parameters []string) error {
	query := x.URL.Query()
	for _, name := range slices.Sorted(maps.Keys(query)) {
		switch {
		case !slices.Contains(parameters, name):
			return badRequest("unknown parameter %q; this route takes %s", name, cmp.Or(strings.Join(parameters, ", "), "none"))
		case len(query[name]) > 1 && name != "stop" && name != "add":
			return badRequest("%s is given twice", name)
		}
	}
	if local := query.Get("local"); local != "" && local != "true" {
		return badRequest("local takes no value; leave it out to ask the leader")
	}
	if x.Method == http.MethodPatch {
		return nil
	}
	return checkNoBody(x)
}

func checkNoBody(x exchange) error {
	if len(bytes.Trim(x.body, "{} \t\r\n")) > 0 {
		return badRequest("this route takes no body; put its parameters in the query")
	}
	return nil
}

// config returns the Config of the leader or, if local, of this server.
func (h *Handler) config(x exchange, local bool) (c StoredConfig, err error) {
	if !local {
		if _, err := h.state(x.Context()); err != nil {
			return c, err
		}
	}
	x.turn.end()
	c.Config, c.Index, err = h.options.Store.Load(x.Context())
	if err != nil {
		return c, fmt.Errorf("loading the Config: %w", err)
	}
	return c, nil
}

// editConfig stores an edit of the Config. With ?cas it fails if the index is another. Without, it
// makes the edit again on whatever has changed meanwhile.
func (h *Handler) editConfig(x exchange, edit func(*autopilot.Config) error) error {
	query := x.URL.Query()
	wanted, err := strconv.ParseUint(query.Get("cas"), 10, 64)
	if err != nil && query.Has("cas") {
		return badRequest("cas must be an index, not %q", query.Get("cas"))
	}
	if _, err := h.state(x.Context()); err != nil {
		return err
	}
	x.turn.end()
	err = cas.Edit(x.Context(), h.options.Store, func(c *autopilot.Config, index uint64) (bool, error) {
		reserved := c.Reserved
		c.Drained, c.Retired = slices.Clone(c.Drained), slices.Clone(c.Retired)
		err := edit(c)
		if err == nil {
			err = c.Validate()
		}
		switch {
		case err != nil:
			return false, badRequest("%w", err)
		case query.Has("cas") && wanted != index:
			return false, ErrConfigChanged
		case !(autopilot.Config{Reserved: c.Reserved}).Equal(autopilot.Config{Reserved: reserved}):
			return false, badRequest("reserved is no setting; use reserve, which checks that the server can be spared, and release")
		}
		return true, nil // even if nothing differs, as the copy that was loaded may be out of date
	})
	if err != nil {
		return err
	}
	return h.pilot.AwaitConfig(x.Context(), h.options.Store) // so that who has paused the autopilot can rely on that
}

func (h *Handler) getConfig(x exchange) error {
	c, err := h.config(x, x.URL.Query().Has("local"))
	if err != nil {
		return err
	}
	return reply(x, http.StatusOK, c)
}

// done answers a change that has no more to say.
func done(x exchange, err error) error {
	if err == nil {
		x.w.WriteHeader(http.StatusNoContent)
	}
	return err
}

func (h *Handler) patchConfig(x exchange) error {
	if len(bytes.TrimSpace(x.body)) == 0 {
		return badRequest("the body is empty; it should have the settings to change")
	}
	return done(x, h.editConfig(x, func(c *autopilot.Config) error { return setFrom(x.body, c) }))
}

// setFrom sets what a request names. It may have less of YAML than a file.
func setFrom(settings []byte, c *autopilot.Config) (err error) {
	if _, err = document.Request.Parse(bytes.NewReader(settings)); err == nil {
		*c, err = clusterfile.ReadConfig(bytes.NewReader(settings), *c)
	}
	return err
}

func idsToStop(x exchange) (ids []raft.ServerID) {
	for _, id := range x.URL.Query()["stop"] {
		ids = append(ids, raft.ServerID(id))
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func (h *Handler) getCheck(x exchange) error {
	s, err := h.state(x.Context())
	if err != nil {
		return err
	}
	for _, id := range idsToStop(x) {
		if _, known := s.Server(id); !known {
			return fmt.Errorf("stop %q: %w", id, autopilot.ErrUnknownServer)
		}
	}
	safe, reason := s.SafeToStop(idsToStop(x)...)
	return reply(x, http.StatusOK, Verdict{safe, reason})
}

// A serverList is one of the Config's lists of servers.
type serverList func(*autopilot.Config) *[]raft.ServerID

func drained(c *autopilot.Config) *[]raft.ServerID { return &c.Drained }
func retired(c *autopilot.Config) *[]raft.ServerID { return &c.Retired }

func idParameter(x exchange) (raft.ServerID, error) {
	if id := x.URL.Query().Get("id"); id != "" {
		return raft.ServerID(id), nil
	}
	return "", badRequest("id must name one server")
}

// serverOf returns the server that a request names. One that the State lacks is refused as mistyped,
// unless the Config names it still.
func (h *Handler) serverOf(x exchange, verb string, named func(autopilot.Config, raft.ServerID) bool) (autopilot.ServerState, error) {
	id, err := idParameter(x)
	if err != nil {
		return autopilot.ServerState{}, err
	}
	s, err := h.state(x.Context())
	if err != nil {
		return autopilot.ServerState{}, err
	}
	srv, known := s.Server(id)
	srv.ID = id
	if !known && !named(s.Config, id) {
		return srv, fmt.Errorf("%s %q: %w", verb, id, autopilot.ErrUnknownServer)
	}
	return srv, nil
}

func (r serverList) has(c autopilot.Config, id raft.ServerID) bool {
	return slices.Contains(*r(&c), id)
}

// set has the list name a server, or not.
func (r serverList) set(id raft.ServerID, named bool) func(*autopilot.Config) error {
	return func(c *autopilot.Config) error {
		list := slices.DeleteFunc(slices.Clone(*r(c)), func(other raft.ServerID) bool { return other == id })
		if named {
			list = append(list, id)
		}
		*r(c) = list
		return nil
	}
}

func (h *Handler) editList(verb string, r serverList, named bool) func(exchange) error {
	return func(x exchange) error {
		srv, err := h.serverOf(x, verb, r.has)
		if err != nil {
			return err
		}
		return done(x, h.editConfig(x, r.set(srv.ID, named)))
	}
}

func (h *Handler) undrain(x exchange) error {
	switch srv, err := h.serverOf(x, "undrain", serverList(drained).has); {
	case err != nil:
		return err
	case srv.Drain:
		return failure(http.StatusConflict, "%q drains by its own record, which only the application can change", srv.ID)
	case srv.Retired && srv.Suffrage != autopilot.NonMember:
		return failure(http.StatusConflict, "%q drains because it is retired; unretire it", srv.ID)
	default:
		return done(x, h.editConfig(x, serverList(drained).set(srv.ID, false)))
	}
}

func (h *Handler) setPaused(paused bool) func(exchange) error {
	return func(x exchange) error {
		return done(x, h.editConfig(x, func(c *autopilot.Config) error { c.Paused = paused; return nil }))
	}
}

func (h *Handler) remove(x exchange) error {
	id, err := idParameter(x)
	if err != nil {
		return err
	}
	return done(x, h.pilot.Remove(x.Context(), id))
}

func (h *Handler) transfer(x exchange) error { return done(x, h.transferTo(x)) }

func (h *Handler) transferTo(x exchange) error {
	id, err := idParameter(x)
	if err != nil && x.URL.Query().Has("id") { // as from a script's empty variable
		return err
	}
	return h.pilot.Transfer(x.Context(), id)
}

// maxAdded bounds what a reader can make the leader plan for.
const maxAdded = 100

func (h *Handler) getForecast(x exchange) error {
	w, err := whatIf(x)
	if err != nil {
		return err
	}
	if err := x.turn.take(x.Context(), h.readers.forecasts); err != nil {
		return err
	}
	s, err := h.state(x.Context())
	if err != nil {
		return err
	}
	if settings := x.URL.Query().Get("config"); settings != "" {
		if err = setFrom([]byte(settings), &s.Config); err != nil {
			return badRequest("config: %w", err)
		}
	}
	w.Config = &s.Config
	outlook, err := h.pilot.ForecastIf(w)
	if errors.Is(err, autopilot.ErrCannotAdd) {
		return badRequest("%w", err)
	} else if err != nil {
		return err
	}
	return reply(x, http.StatusOK, outlook)
}

// whatIf reads what a request supposes of the servers.
func whatIf(x exchange) (w autopilot.WhatIf, err error) {
	query := x.URL.Query()
	w.Stop = idsToStop(x)
	if query.Has("stay_listed") {
		w.StayListed, err = strconv.ParseBool(query.Get("stay_listed"))
		if err != nil {
			return w, badRequest("stay_listed must be true or false")
		}
	}
	if len(query["add"]) > maxAdded {
		return w, badRequest("add is given %d times, and the limit is %d", len(query["add"]), maxAdded)
	}
	for _, record := range query["add"] {
		var s autopilot.Server
		decoder := json.NewDecoder(strings.NewReader(record))
		decoder.DisallowUnknownFields() // a misspelt key would give the forecast for another server
		if err = decoder.Decode(&s); err == nil && decoder.More() {
			err = errors.New("something follows it")
		}
		if err != nil {
			return w, badRequest(`add must be one server's record in JSON, such as {"id":"d"}: %.200s`, err.Error())
		}
		w.Add = append(w.Add, s)
	}
	return w, nil
}
