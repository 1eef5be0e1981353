package node

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/backup"
	"github.com/autopilot/autopilot/internal/durable"
	"github.com/autopilot/autopilot/internal/quorum"
	"github.com/autopilot/autopilot/internal/signal"
)

// staging is the folder that has the backups which are being restored, each under the ID of its restore.
type staging struct {
	dir string
	fsm *fsm
}

// undoName has the FSM's own data while it tries a backup.
const undoName = "undo"

var restoreID = regexp.MustCompile(`^[A-Z2-7]{16}$`)

func (s staging) path(name string) string { return filepath.Join(s.dir, name) }

func (s staging) remove(id string) { _ = os.Remove(s.path(id)) } // or a later sweep does

// store keeps a backup durably, if it is sound.
func (s staging) store(id string, from io.Reader) (info backup.Info, err error) {
	s.sweep()
	if err := errors.Join(os.MkdirAll(s.dir, 0o700), durable.Sync(filepath.Dir(s.dir))); err != nil {
		return info, err
	}
	err = durable.Write(s.path(id), func(w io.Writer) error {
		info, err = backup.Inspect(io.TeeReader(from, w))
		return err
	})
	return info, err
}

// sweep removes what a crash has left of earlier restores.
func (s staging) sweep() {
	files, _ := os.ReadDir(s.dir) // it may not be there
	r := s.fsm.state.Load().Restore
	for _, file := range files {
		if info, err := file.Info(); err == nil && time.Since(info.ModTime()) > 24*time.Hour && (r == nil || r.ID != file.Name()) {
			s.remove(file.Name())
		}
	}
}

// open returns the application's bytes in a backup, and how many they are.
func (s staging) open(id string) (_ io.ReadCloser, size int64, err error) {
	file, err := os.Open(s.path(id))
	if err != nil {
		return nil, 0, err
	}
	r, err := backup.NewReader(file)
	if err != nil {
		return nil, 0, errors.Join(err, file.Close())
	}
	_, own, data, err := splitSnapshot(r)
	if err != nil {
		return nil, 0, errors.Join(fmt.Errorf("%w: %w", backup.ErrInvalid, err), file.Close())
	}
	return readCloser{data, file}, r.Size - int64(own), nil
}

func (s staging) damaged(id string) bool {
	file, err := os.Open(s.path(id))
	if err == nil {
		defer file.Close()
		_, err = backup.Inspect(file)
	}
	return errors.Is(err, backup.ErrInvalid)
}

// try reports whether the application's FSM can read a backup, and leaves it as it was. It runs in place of an Apply.
func (s staging) try(id string, app raft.FSM) error {
	data, _, err := s.open(id)
	if err != nil {
		return err
	}
	defer data.Close()
	own, err := app.Snapshot()
	if err == nil {
		err = durable.Write(s.path(undoName), func(w io.Writer) error { return own.Persist(plainSink{w}) })
		own.Release()
	}
	if err != nil {
		return fmt.Errorf("saving the present data: %w", err)
	}
	refusal := restoreOrRecover(app, data)
	if err := s.undo(app); err != nil { // as raft does when an FSM cannot read its own snapshot
		panic(fmt.Sprintf("node: going back to the present data after the trial of a backup: %v", err))
	}
	if refusal != nil {
		return fmt.Errorf("%w: the application cannot read its data: %w", backup.ErrInvalid, refusal)
	}
	return nil
}

func restoreOrRecover(app raft.FSM, data io.Reader) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	return app.Restore(io.NopCloser(data))
}

// undo ends a trial. With no FSM it only forgets one, for a server whose raft is about to restore a snapshot anyway.
func (s staging) undo(app raft.FSM) error {
	file, err := os.Open(s.path(undoName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if app != nil {
		err = app.Restore(io.NopCloser(bufio.NewReader(file)))
	}
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	return errors.Join(os.Remove(file.Name()), durable.Sync(s.dir))
}

// A plainSink lets an FSM write a snapshot that is not for raft.
type plainSink struct{ io.Writer }

func (plainSink) ID() string    { return undoName }
func (plainSink) Close() error  { return nil }
func (plainSink) Cancel() error { return nil }

// stagingRoute is served on node's own port alone, to whomever raft would send all data.
const stagingRoute = "/staged/"

func (s staging) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch id := strings.TrimPrefix(r.URL.Path, stagingRoute); {
	case !restoreID.MatchString(id):
		http.NotFound(w, r)
	case r.Method == http.MethodPut:
		if _, err := s.store(id, r.Body); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	default:
		http.ServeFile(w, r, s.path(id))
	}
}

// spread has a majority of the voters store the backup, so that any later leader can get it.
func (n *Node) spread(ctx context.Context, id string) error {
	var sending sync.WaitGroup
	voters := n.otherVoters()
	errs := make([]error, len(voters))
	for i, voter := range voters {
		sending.Go(func() {
			file, err := os.Open(n.staging.path(id))
			if err == nil {
				defer file.Close() // unless the request has
				err = n.callStaging(ctx, voter, http.MethodPut, id, file, func(io.Reader) error { return nil })
			}
			errs[i] = err
		})
	}
	sending.Wait()
	stored := 1
	for _, err := range errs {
		if err == nil {
			stored++
		}
	}
	if stored < quorum.Majority(len(voters)+1) {
		return fmt.Errorf("no majority of the voters has stored the backup: %w", errors.Join(errs...))
	}
	return nil
}

// fetch gets the backup from another voter, unless this server has it.
func (n *Node) fetch(ctx context.Context, id string) error {
	if _, err := os.Stat(n.staging.path(id)); err == nil {
		return nil
	}
	errs := []error{errors.New("no voter that answers has the backup; start the others, or restore it again")}
	for _, voter := range n.otherVoters() {
		err := n.callStaging(ctx, voter, http.MethodGet, id, http.NoBody, func(file io.Reader) error {
			_, err := n.staging.store(id, file)
			return err
		})
		if err == nil {
			return nil
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func (n *Node) otherVoters() (ids []raft.ServerID) {
	for _, m := range n.pilot.Members() {
		if m.Suffrage == raft.Voter && m.ID != n.self.ID {
			ids = append(ids, m.ID)
		}
	}
	return ids
}

// callStaging gives up on a server that has been silent or stalled for ten seconds.
func (n *Node) callStaging(ctx context.Context, server raft.ServerID, method, id string, body io.Reader, read func(io.Reader) error) error {
	s, err := n.standingOf(ctx, server)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		for signal.Sleep(ctx, time.Second) {
			state, err := n.pilot.State()
			if srv, _ := state.Server(server); err != nil || !srv.UnresponsiveSince.IsZero() && time.Since(srv.UnresponsiveSince) > 10*time.Second {
				cancel(errors.New("it does not follow this server"))
			}
		}
	}()
	req, err := http.NewRequestWithContext(ctx, method, "http://"+s.Port+stagingRoute+id, body)
	if err != nil {
		return err
	}
	resp, err := n.peers.RoundTrip(req)
	if err != nil {
		return fmt.Errorf("%s: %w", server, err)
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		text, _ := io.ReadAll(io.LimitReader(resp.Body, 1<<10)) // the status is enough without it
		return fmt.Errorf("%s answers %d: %s", server, resp.StatusCode, strings.TrimSpace(string(text)))
	}
	return read(resp.Body)
}
