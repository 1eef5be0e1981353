package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/backup"
)

// The routes whose bodies may have any size, and so are streamed. Saving is a POST so that it needs what a change needs.
const (
	saveRoute    = "POST /v1/autopilot/backup"
	restoreRoute = "POST /v1/autopilot/restore"
)

// streamPatience is how long a stream may stand still. It begins only once the leader has taken a snapshot.
const streamPatience = 10 * time.Minute

func (h *Handler) routeBackups() {
	h.handle(saveRoute, refuseAPI, h.saveBackup)
	h.handle(restoreRoute, refuseAPI, h.restoreBackup)
}

func (h *Handler) saveBackup(x exchange) error {
	if h.options.Raft == nil {
		return failure(http.StatusNotImplemented, "this server saves no backups; its program must set operator.Options.Raft")
	}
	if _, err := h.state(x.Context()); err != nil {
		return err
	}
	x.w.Header().Set("Content-Type", "application/octet-stream")
	out := &countedWriter{to: x.w}
	_, err := backup.Save(x.Context(), out, h.options.Raft, h.pilot.Standing().Identity)
	if err != nil && out.n > 0 {
		return startedError{err}
	}
	return err
}

// A startedError comes after a part of the answer, so it cannot be told. The client finds its file cut short.
type startedError struct{ error }

type countedWriter struct {
	to io.Writer
	n  int
}

func (w *countedWriter) Write(b []byte) (int, error) {
	w.n += len(b)
	return w.to.Write(b)
}

func (h *Handler) restoreBackup(x exchange) error {
	if h.options.Restore == nil {
		return failure(http.StatusNotImplemented, "this server restores no backups; that needs package node")
	}
	if _, err := h.state(x.Context()); err != nil {
		return err
	}
	return done(x, h.options.Restore(x.Context(), x.Body))
}

// stream lifts the HTTP server's timeouts from an exchange, and bounds each read and write instead.
func (x *exchange) stream() {
	s := &stream{x.w, x.Body, http.NewResponseController(x.w)}
	_, _ = s.control.SetReadDeadline(time.Time{}), s.control.SetWriteDeadline(time.Time{}) // not every writer has them
	x.w, x.Body = s, s
}

type stream struct {
	http.ResponseWriter
	io.ReadCloser
	control *http.ResponseController
}

func (s *stream) Unwrap() http.ResponseWriter { return s.ResponseWriter }

func (s *stream) Read(b []byte) (int, error) {
	_ = s.control.SetReadDeadline(time.Now().Add(streamPatience))
	defer s.control.SetReadDeadline(time.Time{}) //nolint:errcheck // as above
	return s.ReadCloser.Read(b)
}

func (s *stream) Write(b []byte) (int, error) {
	_ = s.control.SetWriteDeadline(time.Now().Add(streamPatience))
	return s.ResponseWriter.Write(b)
}

// forwardStream is forward for those routes.
func (h *Handler) forwardStream(x exchange, leader raft.ServerID) error {
	base, err := h.options.URL(leader)
	if err != nil {
		return unreachable(leader, err)
	}
	target, err := url.Parse(base)
	if err != nil {
		return unreachable(leader, err)
	}
	(&httputil.ReverseProxy{
		Transport: h.options.Transport, ErrorLog: log.New(io.Discard, "", 0), // the client sees what is cut short
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, cause error) { err = unreachable(leader, cause) },
		Rewrite: func(p *httputil.ProxyRequest) {
			p.SetURL(target)
			p.Out.Header = forwardedHeaders(x.Header)
			p.Out.Header.Set(forwardedHeader, "1")
		},
	}).ServeHTTP(x.w, x.Request)
	return err
}

// SaveBackup writes a backup to w, and checks it on the way. After an error, what it has written is no backup.
// It gives up if nothing comes for ten minutes.
func (c Client) SaveBackup(ctx context.Context, w io.Writer) (backup.Info, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	patience := time.AfterFunc(streamPatience, func() { cancel(fmt.Errorf("the server has sent nothing for %s", streamPatience)) })
	defer patience.Stop()
	body, err := c.stream(ctx, "backup", http.NoBody)
	if err != nil {
		return backup.Info{}, err
	}
	defer body.Close()
	info, err := backup.Inspect(io.TeeReader(body, io.MultiWriter(w, watchdog{patience})))
	if errors.Is(err, backup.ErrInvalid) {
		err = fmt.Errorf("the server has not sent a whole backup: %w", err)
	}
	return info, err
}

type watchdog struct{ *time.Timer }

func (w watchdog) Write(b []byte) (int, error) {
	w.Reset(streamPatience)
	return len(b), nil
}

// RestoreBackup replaces the cluster's data with a backup's, and returns when that is done. The leader checks the whole
// file first. Nothing has changed after an error, unless the error says that the restore may go on.
func (c Client) RestoreBackup(ctx context.Context, file io.Reader) error {
	if err := c.CheckOneCluster(ctx); err != nil {
		return err
	}
	body, err := c.stream(ctx, "restore", file)
	if err == nil {
		return body.Close()
	}
	unsure := []int{http.StatusInternalServerError, http.StatusBadGateway, http.StatusGatewayTimeout}
	if refusal := new(Error); errors.As(err, &refusal) && !slices.Contains(unsure, refusal.StatusCode) {
		return err
	}
	return fmt.Errorf("%w; the restore may go on by itself: the status shows one that is under way, and the history one that is done", err)
}

// stream makes a request that may take any time, and is sent once.
func (c Client) stream(ctx context.Context, route string, body io.Reader) (io.ReadCloser, error) {
	if f, several := c.http().Transport.(*failover); several {
		if _, err := f.chooseForChange(ctx, c.header()); err != nil {
			return nil, err
		}
		c = c.Current()
	}
	req, err := c.request(ctx, http.MethodPost, route, nil, io.NopCloser(body))
	if err != nil {
		return nil, err
	}
	if body == http.NoBody {
		req.Body = http.NoBody
	}
	patient := *c.http()
	patient.Timeout, c.HTTP = 0, &patient
	resp, err := c.open(req)
	if err != nil {
		return nil, fmt.Errorf("asking %s: %w", req.URL.Host, cmp.Or(context.Cause(ctx), err))
	}
	if resp.StatusCode/100 == 2 {
		return resp.Body, nil
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(io.LimitReader(resp.Body, maxBody)) // the status is enough without it
	return nil, refusalIn(response{resp, text}, req)
}
