package operator

import (
	"embed"
	"io/fs"
	"net/http"
)

//go:embed ui
var page embed.FS

func (h *Handler) routePage() {
	for route, serve := range map[string]func(exchange) error{
		"GET /ui":          pageFiles("text/html", "ui/page.html", ""),
		"GET /ui/page.css": pageFiles("text/css", "ui/page.css", ""),
		"GET /ui/page.js":  pageFiles("text/javascript", "ui/script/*.js", "\"use strict\";\n"),
		"GET /ui/{$}": func(x exchange) error { // the page's links are relative, so that it works under any prefix
			x.w.Header().Set("Location", "../ui")
			x.w.WriteHeader(http.StatusFound)
			return nil
		},
	} {
		// The files tell nothing of the cluster, and a browser needs them to ask for the token.
		h.mux.HandleFunc(route, func(w http.ResponseWriter, r *http.Request) {
			x := exchange{Request: r, w: w, turn: new(turn)}
			if err := serve(x); err != nil {
				refuseAPI(x, statusOf(err), err)
			}
		})
	}
}

// pageFiles serves the files that match a pattern as one, so that a browser behind a load balancer
// cannot get the parts of two releases.
func pageFiles(mediaType, pattern, preamble string) func(exchange) error {
	return func(x exchange) error {
		names, err := fs.Glob(page, pattern)
		if err != nil {
			return err
		}
		whole := []byte(preamble)
		for _, name := range names {
			part, err := page.ReadFile(name)
			if err != nil {
				return err
			}
			whole = append(whole, part...)
		}
		x.w.Header().Set("Content-Security-Policy", "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'")
		x.send(http.StatusOK, mediaType+"; charset=utf-8", whole)
		return nil
	}
}
