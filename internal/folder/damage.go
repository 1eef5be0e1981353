package folder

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
		"move the whole folder away and start again with another server to join: it will catch up. If not, keep the folder, "+
		"and see the runbook on a lost quorum",
		filepath.Join(dir, "raft.db"), cause)
}

// openLog opens raft.db, unless it is damaged. Bbolt would make a new one in place of a missing or
// empty file, and trusts the pages of any other.
func openLog(dir string) (bolt Bolt, err error) {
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
	bolt, err = OpenBolt(raftboltdb.Options{Path: path, BoltOptions: &bbolt.Options{Timeout: time.Second}})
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

// checkTerm refuses snapshots beside a new raft.db, and undoes a bootstrap that a crash has cut in half.
func (f *Folder) checkTerm() error {
	key := []byte("CurrentTerm")
	term, _ := f.Stable.GetUint64(key) // an error means that there is none, or raft will tell
	snapshots, err := f.Snapshots.List()
	if err != nil {
		return err
	}
	last, err := f.Logs.LastIndex()
	switch {
	case err != nil:
		return err
	case term == 0 && len(snapshots) > 0 && f.bolt != nil:
		return damaged(f.Dir, "is new beside older snapshots")
	case term == 1 && len(snapshots) == 0 && last == 0:
		// Raft writes the term and then the first entry, and takes either for state. Term 1 never has a leader.
		return f.Stable.SetUint64(key, 0)
	}
	return nil
}

// removeHalfWrittenSnapshots clears away what a crash has left, which raft never does.
func (f *Folder) removeHalfWrittenSnapshots(log hclog.Logger) error {
	dir := filepath.Join(f.Dir, "snapshots")
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if strings.HasSuffix(e.Name(), ".tmp") {
			log.Info("removing a half-written snapshot", "name", e.Name())
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, e.Name())))
		}
	}
	return err
}
