package route

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// NewHandler serves the instances of a Source as a JSON array, which decodes into a []Instance.
// Each also has its status and its weight. The path names the service:
//
//	mux.Handle("/instances/", http.StripPrefix("/instances", route.NewHandler(feed)))
//
//	GET /instances/db                  those that may get traffic
//	GET /instances/db?passing          only those that are passing
//	GET /instances/db?tag=voter&tag=a  only those with all of these tags
//	GET /instances/db?all              also those that are critical or in maintenance
//	GET /instances/                    of every service
//
// It answers 503 when the Source fails. It lets anybody read.
func NewHandler(source Source) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			w.Header().Set("Allow", "GET, HEAD")
			refuse(w, http.StatusMethodNotAllowed, errors.New("use GET"))
			return
		}
		wanted, err := filterOf(r.URL)
		if err != nil {
			refuse(w, http.StatusBadRequest, err)
			return
		}
		t, err := source.Table()
		if err == nil {
			t, err = t.Table()
		}
		if err != nil {
			refuse(w, http.StatusServiceUnavailable, err)
			return
		}
		entries := []entry{}
		for _, in := range t.where(wanted) {
			entries = append(entries, entry{in, in.Status(), in.Weight()})
		}
		reply(w, http.StatusOK, entries)
	})
}

// An entry is an instance with what follows from it, so that no client has to know the rules.
type entry struct {
	Instance
	Status Status `json:"status"`
	Weight int    `json:"weight"`
}

func filterOf(u *url.URL) (func(Instance) bool, error) {
	if len(u.Path)+len(u.RawQuery) > 8<<10 { // each tag is looked for in each instance
		return nil, errors.New("the path and the query are longer than 8 KiB")
	}
	values, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, fmt.Errorf("the query: %w", err)
	}
	q, all := Query{Service: strings.Trim(u.Path, "/"), Tags: values["tag"]}, false
	if strings.Contains(q.Service, "/") {
		return nil, fmt.Errorf("the path %q should be one service's name", u.Path)
	}
	flags := map[string]*bool{"passing": &q.OnlyPassing, "all": &all}
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if flag := flags[key]; flag != nil {
			*flag, err = strconv.ParseBool(cmp.Or(values.Get(key), "true"))
			if err != nil {
				return nil, fmt.Errorf("%s must be true or false, not %q", key, values.Get(key))
			}
		} else if key != "tag" { // or a mistyped filter would send clients to the wrong servers
			return nil, fmt.Errorf("%q is none of passing, tag and all", key)
		}
	}
	switch {
	case all && q.OnlyPassing:
		return nil, errors.New("all and passing cannot be used together")
	case all:
		return q.matchesServiceAndTags, nil
	default:
		return q.Matches, nil
	}
}

func refuse(w http.ResponseWriter, status int, err error) {
	reply(w, status, map[string]string{"error": err.Error()})
}

func reply[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // the client has gone
}
