package operator

import (
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"

	"github.com/autopilot/autopilot"
)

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
	w.Stop = stopping(x)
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
