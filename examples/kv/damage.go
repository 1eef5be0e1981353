package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// damaged is the error for a folder whose raft.db has lost what the server once stored.
func damaged(dir, cause string) error {
	return fmt.Errorf("%s %s, so this server has lost writes that it acknowledged. If the other servers have a leader, "+
		"move the whole folder away and start again with --join: it will catch up. If not, keep the folder, "+
		"and see the runbook on a lost quorum, or restore the whole folder from a backup",
		filepath.Join(dir, "raft.db"), cause)
}

// openLog opens raft.db, unless it is damaged. Bbolt would make a new one in place of a missing or
// empty file, and trusts the pages of any other.
func openLog(dir string) (bolt boltStore, err error) {
	path := filepath.Join(dir, "raft.db")
	_, err = os.Stat(filepath.Join(dir, "node.json")) // which is written after raft.db
	claimed := err == nil
	switch file, err := os.Stat(path); {
	case errors.Is(err, fs.ErrNotExist) && claimed:
		return nil, damaged(dir, "is missing beside node.json")
	case err != nil: // a new folder, or bbolt will tell
	case file.Size() == 0 && claimed:
		return nil, damaged(dir, "is empty beside node.json")
	case file.Size() > 0:
		if err := checkLog(dir, path); err != nil {
			return nil, err
		}
	}
	bolt, err = openBolt(raftboltdb.Options{Path: path, BoltOptions: &bbolt.Options{Timeout: time.Second}})
	if err != nil {
		return nil, fmt.Errorf("opening %s: %w", dir, err)
	}
	return bolt, nil
}

// checkLog visits every key, and changes nothing.
func checkLog(dir, path string) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true)) // the file is mapped
	defer func() {
		if cause := recover(); cause != nil {
			err = damaged(dir, fmt.Sprintf("is damaged (%v)", cause))
		}
	}()
	options := bbolt.Options{Timeout: time.Second, ReadOnly: true}
	db, err := bbolt.Open(path, 0o600, &options)
	if errors.Is(err, bolterrors.ErrTimeout) || errors.Is(err, fs.ErrPermission) {
		return err
	} else if err != nil {
		return damaged(dir, fmt.Sprintf("is damaged (%v)", err))
	}
	defer db.Close()
	err = db.View(func(tx *bbolt.Tx) error {
		if file, err := os.Stat(path); err != nil {
			return err
		} else if file.Size() < tx.Size() {
			return damaged(dir, fmt.Sprintf("is cut short, at %d of %d bytes", file.Size(), tx.Size()))
		}
		return tx.ForEach(func(_ []byte, b *bbolt.Bucket) error { return b.ForEach(func(_, _ []byte) error { return nil }) })
	})
	if err != nil {
		return err
	}
	options.PreLoadFreelist = true // which reads beyond the end of a file that is cut short
	whole, err := bbolt.Open(path, 0o600, &options)
	if err != nil {
		return damaged(dir, fmt.Sprintf("is damaged (%v)", err))
	}
	return whole.Close()
}

// checkSnapshots refuses snapshots beside a new raft.db, and clears away those that a crash has left
// half written, which raft never does.
func (d *data) checkSnapshots(log hclog.Logger) error {
	whole, err := d.snapshots.List()
	if err != nil {
		return err
	}
	if term, _ := d.bolt.GetUint64([]byte("CurrentTerm")); term == 0 && len(whole) > 0 { // an error means that there is none
		return damaged(d.dir, "is new beside older snapshots")
	}
	dir := filepath.Join(d.dir, "snapshots")
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if strings.HasSuffix(e.Name(), ".tmp") {
			log.Info("removing a half-written snapshot", "name", e.Name())
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, e.Name())))
		}
	}
	return err
}
