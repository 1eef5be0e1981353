// Package folder is a server's data folder: node.json says whose it is, raft.db has raft's log and stable store,
// and snapshots/ its snapshots. It refuses a folder that has lost a part of what the server stored.
package folder

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/autopilot/autopilot/internal/durable"
)

// format is the version of node.json, and of the folder's layout.
const format = 1

type nodeFile struct {
	Format int           `json:"format"`
	ID     raft.ServerID `json:"id"`
}

// Stores are raft's three.
type Stores struct {
	Logs      raft.LogStore
	Stable    raft.StableStore
	Snapshots raft.SnapshotStore
}

// A Folder is open, and locked if it has raft's log.
type Folder struct {
	Stores
	Dir string
	ID  raft.ServerID

	bolt Bolt // nil if the application has brought the log
}

// A Bolt is raft.db.
type Bolt interface {
	raft.LogStore
	raft.StableStore
	Close() error
}

// OpenBolt is a variable so that tests can have a disk fail.
var OpenBolt = func(o raftboltdb.Options) (Bolt, error) { return raftboltdb.New(o) }

// NewID makes up a server's ID.
func NewID() raft.ServerID { return raft.ServerID(strings.ToLower(rand.Text()[:12])) }

// Open opens the folder for the server id or, if that is empty, for whichever it belongs to. It makes the stores
// that own lacks.
func Open(dir string, id raft.ServerID, own Stores, log hclog.Logger) (*Folder, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	f := &Folder{Stores: own, Dir: dir}
	if err := f.open(id, log); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func (f *Folder) open(id raft.ServerID, log hclog.Logger) (err error) {
	if f.Logs == nil {
		f.bolt, err = openLog(f.Dir) // bbolt's lock is the folder's
		if errors.Is(err, bolterrors.ErrTimeout) {
			return fmt.Errorf("%s is in use by another process", f.Dir)
		} else if err != nil {
			return err
		}
		f.Stable = f.bolt
		if f.Logs, err = raft.NewLogCache(512, f.bolt); err != nil {
			return err
		}
	}
	if f.Snapshots == nil {
		if f.Snapshots, err = raft.NewFileSnapshotStoreWithLogger(f.Dir, 2, log); err != nil {
			return err
		}
		if err := f.removeHalfWrittenSnapshots(log); err != nil {
			return err
		}
	}
	if err := f.identify(id); err != nil {
		return err
	}
	return f.checkTerm()
}

// Close closes the stores that Open has made.
func (f *Folder) Close() error {
	if f.bolt == nil {
		return nil
	}
	return f.bolt.Close()
}

// HasState reports whether the server has been part of a cluster.
func (f *Folder) HasState() (bool, error) {
	return raft.HasExistingState(f.Logs, f.Stable, f.Snapshots)
}

func (f *Folder) identify(id raft.ServerID) error {
	path := filepath.Join(f.Dir, "node.json")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return f.claim(path, id)
	} else if err != nil {
		return err
	}
	var node nodeFile
	switch err := json.Unmarshal(WithoutBOM(text), &node); {
	case err != nil:
		return fmt.Errorf("%s: %w", path, err)
	case node.Format != format:
		return fmt.Errorf("%s has the format %d, and this release reads only %d", path, node.Format, format)
	case node.ID == "":
		return fmt.Errorf("%s has no id", path)
	case id != "" && id != node.ID:
		return fmt.Errorf("%s belongs to the server %q, not to %q", f.Dir, node.ID, id)
	}
	f.ID = node.ID
	return nil
}

// WithoutBOM is for the files that people may write by hand.
func WithoutBOM(text []byte) []byte { return []byte(strings.TrimPrefix(string(text), "\ufeff")) }

// claim writes node.json. State that is there already needs the application's word on whose it is.
func (f *Folder) claim(path string, id raft.ServerID) error {
	if used, err := f.HasState(); err != nil {
		return err
	} else if used && id == "" {
		return fmt.Errorf("%s has raft state but no node.json to say whose; start this server once with the ID that it has in the cluster", f.Dir)
	}
	f.ID = cmp.Or(id, NewID())
	text, _ := json.Marshal(nodeFile{format, f.ID}) // a number and a string
	return durable.WriteFile(path, append(text, '\n'))
}

// stateFiles are a server's state. A folder that has a copy of them can be started as it is.
var stateFiles = []string{"node.json", "raft.db", "snapshots"}

// SetAside moves raft's state into a folder within dir, so that the server starts empty. It can
// be called again after a crash, until the folder has been opened.
func SetAside(dir, name string) error {
	aside := filepath.Join(dir, name)
	if err := os.MkdirAll(aside, 0o700); err != nil {
		return err
	}
	for _, file := range stateFiles {
		if err := os.Rename(filepath.Join(dir, file), filepath.Join(aside, file)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return errors.Join(durable.Sync(aside), durable.Sync(dir))
}

// CopyAside copies raft's state into a folder within this one, unless that is there already. Raft must not be running.
func (f *Folder) CopyAside(name string) error {
	aside := filepath.Join(f.Dir, name)
	if _, err := os.Stat(aside); err == nil {
		return nil
	}
	if err := os.RemoveAll(aside + ".new"); err != nil { // a copy that a crash has cut short
		return err
	}
	for _, top := range stateFiles {
		err := fs.WalkDir(os.DirFS(f.Dir), top, func(path string, entry fs.DirEntry, err error) error {
			to := filepath.Join(aside+".new", path)
			if err != nil || entry.IsDir() {
				return err
			}
			from, err := os.Open(filepath.Join(f.Dir, path))
			if err != nil {
				return err
			}
			defer from.Close()
			if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
				return err
			}
			return durable.Write(to, func(w io.Writer) error { _, err := io.Copy(w, from); return err })
		})
		if err != nil {
			return err
		}
	}
	return errors.Join(os.Rename(aside+".new", aside), durable.Sync(f.Dir))
}
