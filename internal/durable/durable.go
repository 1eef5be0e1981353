// Package durable writes files that are there whole or not at all, also after a crash.
package durable

import (
	"bufio"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
)

// WriteFile is Write for a short text.
func WriteFile(path string, text []byte) error {
	return Write(path, func(w io.Writer) error { _, err := w.Write(text); return err })
}

// Write has fill write a file that only its owner may read. A crash may leave the same name with a number and ".partial" added.
func Write(path string, fill func(io.Writer) error) error {
	return WriteThen(path, fill, func() error { return nil })
}

// WriteThen is Write, and calls ready once the contents are on the disk, before the file takes its name.
func WriteThen(path string, fill func(io.Writer) error, ready func() error) error {
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.partial")
	if err != nil {
		return err
	}
	buffer := bufio.NewWriter(file)
	if err = fill(buffer); err == nil {
		err = errors.Join(buffer.Flush(), file.Sync())
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = ready()
	}
	if err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		_ = os.Remove(file.Name()) // the first error is the one to tell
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
