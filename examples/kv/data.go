package main

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	bolterrors "go.etcd.io/bbolt/errors"
)

// format is the version of all that kv stores: node.json, each command in the log, and snapshots.
const format = 1

func checkFormat(what string, version int) error {
	if version != format {
		return fmt.Errorf("%s has the format %d, and this kv reads only %d", what, version, format)
	}
	return nil
}

// data is the data folder: node.json, raft.db and snapshots/.
type data struct {
	dir       string
	id        raft.ServerID
	bolt      boltStore
	cache     *raft.LogCache
	snapshots *raft.FileSnapshotStore
}

type nodeFile struct {
	Format int           `json:"format"`
	ID     raft.ServerID `json:"id"`
}

type boltStore interface {
	raft.LogStore
	raft.StableStore
	Close() error
}

// openBolt is a variable so that tests can have a disk fail.
var openBolt = func(o raftboltdb.Options) (boltStore, error) { return raftboltdb.New(o) }

// openData opens the folder for the server id or, if that is empty, for whichever it belongs to.
func openData(dir string, id raft.ServerID, log hclog.Logger) (*data, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	bolt, err := openLog(dir) // bbolt's lock is the folder's
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, fmt.Errorf("%s is in use by another process", dir)
	} else if err != nil {
		return nil, err
	}
	d := &data{dir: dir, bolt: bolt}
	d.cache, err = raft.NewLogCache(512, bolt)
	if err == nil {
		d.snapshots, err = raft.NewFileSnapshotStoreWithLogger(dir, 2, log.Named("snapshots"))
	}
	if err == nil {
		err = d.identify(id)
	}
	if err == nil {
		err = d.checkSnapshots(log)
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func (d *data) close() { _ = d.bolt.Close() } // every write has been synced

func (d *data) hasState() (bool, error) { return raft.HasExistingState(d.bolt, d.bolt, d.snapshots) }

func (d *data) identify(id raft.ServerID) error {
	path := filepath.Join(d.dir, "node.json")
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return d.claim(path, cmp.Or(id, raft.ServerID(strings.ToLower(rand.Text()[:12]))))
	} else if err != nil {
		return err
	}
	var node nodeFile
	if err := json.Unmarshal(text, &node); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	switch err := checkFormat(path, node.Format); {
	case err != nil:
		return err
	case node.ID == "":
		return fmt.Errorf("%s has no id", path)
	case id != "" && id != node.ID:
		return fmt.Errorf("%s belongs to the server %q, not to %q", d.dir, node.ID, id)
	}
	d.id = node.ID
	return nil
}

// claim writes node.json, whole or not at all.
func (d *data) claim(path string, id raft.ServerID) error {
	if used, err := d.hasState(); err != nil {
		return err
	} else if used {
		return fmt.Errorf("%s has raft state but no node.json to say whose; restore that file, "+
			`or write it again as {"format":%d,"id":"ID"} with the ID that autopilot status shows for this server`, d.dir, format)
	}
	f, err := os.Create(path + ".new")
	if err != nil {
		return err
	}
	if err := errors.Join(json.NewEncoder(f).Encode(nodeFile{format, id}), f.Sync(), f.Close()); err != nil {
		return err
	}
	d.id = id
	return os.Rename(f.Name(), path)
}
