package operator

import (
	"embed"
	"net/http"
)

//go:embed ui
var page embed.FS

func (h *Handler) routePage() {
	for route, file := range map[string]string{"GET /ui": "ui/page.html", "GET /ui/page.css": "ui/page.css", "GET /ui/page.js": "ui/page.js"} {
		h.handle(route, refuseAPI, func(x exchange) error {
			x.w.Header().Set("Content-Security-Policy", "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'")
			x.turn.end()
			http.ServeFileFS(x.w, x.Request, page, file)
			return nil
		})
	}
	// The page's links are relative, so that it works under any prefix.
	h.handle("GET /ui/{$}", refuseAPI, func(x exchange) error {
		x.w.Header().Set("Location", "../ui")
		x.w.WriteHeader(http.StatusFound)
		return nil
	})
}
