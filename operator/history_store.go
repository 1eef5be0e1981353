package operator

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/autopilot/autopilot/internal/signal"
)

// A HistoryStore keeps one server's copy of the history through a restart. It is not replicated. Its
// methods are called one at a time, and nothing else waits for them.
type HistoryStore interface {
	// Load returns what was saved last, or nothing if nothing was.
	Load() ([]byte, error)
	// Save replaces that, whole or not at all.
	Save(data []byte) error
}

// HistoryFile returns a HistoryStore that is a file, in a folder that exists. It writes to the same
// path with ".new" added, and renames that. It is a TimeStore too, by the time of an empty file with ".time" added.
func HistoryFile(path string) HistoryStore { return historyFile(path) }

type historyFile string

func (path historyFile) Load() ([]byte, error) {
	data, err := os.ReadFile(string(path))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

func (path historyFile) Save(data []byte) error {
	f, err := os.OpenFile(string(path)+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err = errors.Join(err, f.Sync(), f.Close()); err != nil {
		_ = os.Remove(f.Name()) // raft may need the room
		return err
	}
	return os.Rename(f.Name(), string(path))
}

func (path historyFile) SaveTime(at time.Time) error {
	err := os.Chtimes(string(path)+".time", at, at)
	if errors.Is(err, fs.ErrNotExist) {
		err = errors.Join(os.WriteFile(string(path)+".time", nil, 0o600), os.Chtimes(string(path)+".time", at, at))
	}
	return err
}

func (path historyFile) LoadTime() (time.Time, error) {
	info, err := os.Stat(string(path) + ".time")
	if errors.Is(err, fs.ErrNotExist) {
		return time.Time{}, nil
	} else if err != nil {
		return time.Time{}, err
	}
	return info.ModTime(), nil
}

const (
	// storeWait is the longest that Run waits for the store as it begins, and as it ends.
	storeWait  = time.Second
	storeRetry = 5 * time.Second
)

// A saver has the store follow the log.
type saver struct {
	store HistoryStore
	log   *eventLog

	using  sync.Mutex // an earlier Run may have left a call behind
	loaded bool
	saved  string // the log's cursor then

	mu      sync.Mutex
	calling time.Time // since when, if a call is under way
	err     error     // of the last call
	damaged int       // lines
}

func newSaver(store HistoryStore, log *eventLog) *saver { return &saver{store: store, log: log} }

// start returns once the stored events are in the log, and its stop once the log is stored. Neither
// waits long for that.
func (k *saver) start() (stop func()) {
	if k.store == nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.Background())
	tried, done := make(chan struct{}, 1), make(chan struct{})
	go func() {
		defer close(done)
		k.run(ctx, tried)
	}()
	await := func(c chan struct{}) {
		select {
		case <-c:
		case <-time.After(storeWait):
		}
	}
	await(tried)
	return func() { cancel(); await(done) }
}

func (k *saver) run(ctx context.Context, tried chan struct{}) {
	k.using.Lock()
	defer k.using.Unlock()
	for {
		changed, last := k.log.changed.Next(), ctx.Err() != nil
		size, err := k.update()
		signal.Poke(tried)
		if last {
			return
		}
		if err != nil {
			signal.Sleep(ctx, storeRetry)
			continue
		}
		signal.Sleep(ctx, 100*time.Millisecond+time.Duration(size)*time.Microsecond) // at most 1 MB a second, on a disk that raft may share
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// update saves what is new, and returns how many bytes it wrote. It never replaces what it has not read.
func (k *saver) update() (size int, err error) {
	k.setStatus(time.Now(), nil)
	defer func() { k.setStatus(time.Time{}, err) }()
	if !k.loaded {
		if err := k.load(); err != nil {
			return 0, fmt.Errorf("loading: %w", err)
		}
	}
	records, cursor := k.log.after(nil)
	if cursor == k.saved {
		return 0, nil
	}
	var data []byte
	for _, r := range records {
		data = append(append(data, r.line...), '\n')
	}
	if err := k.store.Save(data); err != nil {
		return 0, fmt.Errorf("saving: %w", err)
	}
	k.saved = cursor
	return len(data), nil
}

func (k *saver) load() error {
	data, err := k.store.Load()
	if err != nil {
		return err
	}
	var records []*record
	damaged := 0
	for line := range bytes.Lines(bytes.TrimPrefix(data, []byte("\ufeff"))) {
		line = bytes.TrimSpace(line)
		if len(line) == 0 {
			continue
		}
		if r, err := parseRecord(line); err == nil {
			records = append(records, r)
		} else {
			damaged++
		}
	}
	if damaged > 0 && len(records) == 0 {
		if err := k.setAside(data); err != nil {
			return err
		}
	}
	k.log.merge(records)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.loaded, k.damaged = true, damaged
	return nil
}

// setAside makes way for a new history if what is stored is the beginning of one, or the zeros that a crash may leave.
func (k *saver) setAside(data []byte) error {
	const start = `{"time":"`
	text := strings.Trim(string(data), "\ufeff\x00 \t\r\n")
	if !strings.HasPrefix(text, start) && !strings.HasPrefix(start, text) || strings.Contains(text, "\n") { // as when the path is that of another file
		return errors.New("what is stored is no history, and is left as it is")
	}
	reason := "it was cut short in its first line, which read: " + text
	if path, isFile := k.store.(historyFile); isFile {
		reason = "it was cut short in its first line, and is set aside as " + filepath.Base(string(path)) + ".damaged"
		if err := os.Rename(string(path), string(path)+".damaged"); err != nil {
			return err
		}
	}
	k.log.write(0, Event{Kind: EventGap, Summary: fmt.Sprintf("the history that %s had stored is lost", cmp.Or(k.log.self, "a server")), Reason: reason})
	return nil
}

func (k *saver) setStatus(calling time.Time, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.calling = calling
	if calling.IsZero() {
		k.err = err
	}
}

func (k *saver) notices() (notices []string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.damaged > 0 {
		notices = append(notices, fmt.Sprintf("damaged lines were skipped in this server's stored history: %d", k.damaged))
	}
	switch age := time.Since(k.calling); {
	case !k.calling.IsZero() && age >= minDuration:
		notices = append(notices, fmt.Sprintf("this server is not storing the history: its store has not answered for %s", rounded(age)))
	case k.err != nil:
		notices = append(notices, truncate("this server is not storing the history: "+k.err.Error()))
	}
	return notices
}
