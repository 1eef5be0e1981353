// Package folder is a server's data folder: node.json says whose it is, raft.db has raft's log and stable store,
// and snapshots/ its snapshots. It refuses a folder that has lost a part of what the server stored.
package folder

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	bolterrors "go.etcd.io/bbolt/errors"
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
	return WriteFile(path, append(text, '\n'))
}

// WriteFile writes a file durably, and whole or not at all.
func WriteFile(path string, text []byte) error {
	file, err := os.OpenFile(path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	return Sync(filepath.Dir(path))
}

// Sync makes the names in a directory durable.
func Sync(dir string) error {
	if runtime.GOOS == "windows" { // it cannot open a directory for writing
		return nil
	}
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}
