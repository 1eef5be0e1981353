package main

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/autopilot/autopilot/backup"
	"github.com/autopilot/autopilot/internal/durable"
	"github.com/autopilot/autopilot/internal/metadata"
	"github.com/autopilot/autopilot/operator"
)

type backupCommand struct {
	Save    saveCommand    `cmd:"" help:"Save all data to a file. It has every write that was acknowledged before the command began."`
	Inspect inspectCommand `cmd:"" help:"Check a backup, and tell what it is of. It needs no server."`
	Restore restoreCommand `cmd:"" help:"Replace all data with a backup's. The members and the Config stay as they are."`
}

type saveCommand struct {
	File string `arg:"" help:"The file to write, or - for standard output."`
	Keep int    `default:"1" placeholder:"N" help:"Keep N backups in all: the earlier ones become FILE.1, FILE.2 and so on."`
}

func (c saveCommand) Run(e *env, client operator.Client) error {
	switch {
	case c.Keep < 1 || c.Keep > 1000:
		return errors.New("--keep must be from 1 to 1000")
	case c.File == "-" && (e.terminal || c.Keep > 1):
		return errors.New("a backup is no text, and --keep needs a name; give it a file")
	}
	ctx, stop := signal.NotifyContext(e.ctx, os.Interrupt, syscall.SIGTERM) // so that the unfinished file is removed
	defer stop()
	var info backup.Info
	save := func(w io.Writer) (err error) {
		shown := e.progress("saving", 0)
		defer shown.end()
		info, err = client.SaveBackup(ctx, io.MultiWriter(w, shown))
		return err
	}
	if c.File == "-" {
		return save(e.out)
	}
	if err := checkReplaceable(c.File); err != nil {
		return err
	}
	if err := durable.WriteThen(c.File, save, c.rotate); err != nil {
		return err
	}
	return e.say("saved %s: %s", c.File, describe(info))
}

// checkReplaceable keeps a mistyped name from costing some other file.
func checkReplaceable(path string) error {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer file.Close()
	if stat, err := file.Stat(); err != nil || stat.Mode().IsRegular() && stat.Size() == 0 {
		return err
	} else if !stat.Mode().IsRegular() {
		return fmt.Errorf("%s is no plain file; name one, or - for standard output", path)
	}
	if _, err := backup.NewReader(file); err != nil {
		return fmt.Errorf("%s is there, and is not replaced: %w", path, err)
	}
	return nil
}

// rotate runs once the new backup is whole.
func (c saveCommand) rotate() error {
	name := func(i int) string {
		if i == 0 {
			return c.File
		}
		return fmt.Sprint(c.File, ".", i)
	}
	for i := c.Keep - 1; i > 0; i-- {
		if err := os.Rename(name(i-1), name(i)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func describe(info backup.Info) string {
	return fmt.Sprintf("%s of the cluster %s, up to index %d, from %s", inUnits(info.Size), cmp.Or(info.Cluster, "with no identity"), info.Index, info.Time.Format(time.RFC3339))
}

type inspectCommand struct {
	File string `arg:"" help:"The backup, or - for standard input."`
	jsonFlag
}

func (c inspectCommand) Run(e *env) error {
	file, name, err := e.open(c.File)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := inspect(e, file, name)
	switch {
	case err != nil:
		return err
	case c.JSON:
		return writeJSON(e.out, info)
	default:
		return e.say("%s is sound: %s", name, describe(info))
	}
}

func inspect(e *env, file io.Reader, name string) (backup.Info, error) {
	r, err := backup.NewReader(file)
	if err == nil {
		shown := e.progress("checking", r.Size)
		defer shown.end()
		if _, err = io.Copy(shown, r); err == nil {
			return r.Info, nil
		}
	}
	return backup.Info{}, fmt.Errorf("%s: %w", name, err)
}

type restoreCommand struct {
	File string `arg:"" help:"The backup, or - for standard input, which needs --yes."`
	yesFlag
}

func (c restoreCommand) Run(e *env, client operator.Client) error {
	file, name, err := e.open(c.File)
	if err != nil {
		return err
	}
	defer file.Close()
	var info backup.Info
	var contents io.Reader = file
	if whole, ok := file.(io.ReadSeeker); ok {
		if info, err = inspect(e, whole, name); err == nil {
			_, err = whole.Seek(0, io.SeekStart)
		}
	} else if !c.Yes {
		return errors.New("standard input has the backup, so nothing can be asked; give --yes")
	} else { // the leader checks the rest before it changes anything
		var start bytes.Buffer
		var r *backup.Reader
		if r, err = backup.NewReader(io.TeeReader(file, &start)); err == nil {
			info, contents = r.Info, io.MultiReader(&start, file)
		}
	}
	if err != nil {
		return err
	}
	if err := c.announce(e, client, info); err != nil {
		return err
	}

	shown := e.progress("sending", info.Size)
	err = client.RestoreBackup(e.ctx, io.TeeReader(contents, shown))
	shown.end()
	return confirm(e, err, "restored")
}

// announce says what the restore will replace, and asks.
func (c restoreCommand) announce(e *env, client operator.Client, info backup.Info) error {
	if err := client.CheckOneCluster(e.ctx); err != nil {
		return err
	}
	s, err := currentState(e, &source{ours: client})
	if err != nil {
		return err
	}
	leader, _ := s.Server(s.Leader)
	rows := [][]string{
		{"the backup", describe(info)},
		{"replaces", fmt.Sprintf("all data of the cluster %s, which is at index %d and is led by %s", cmp.Or(s.Identity, "with no identity"), leader.LastIndex, s.Leader)},
		{"and keeps", "its members, its identity and its Config"},
	}
	switch {
	case info.Cluster == s.Identity:
	case info.Cluster != "" && metadata.Unrecovered(info.Cluster) == metadata.Unrecovered(s.Identity):
		rows = append(rows, []string{"! note", "a recovery has changed the cluster's identity, so the backup has another"})
	default:
		rows = append(rows, []string{"! note", "the backup is of another cluster"})
	}
	var w bytes.Buffer
	writeSection(&w, "Restore", rows)
	if err := e.show(&w); err != nil {
		return err
	}
	return c.ask(e, "Every write that is not in the backup will be lost.")
}

// A progress counts bytes, and shows them on a terminal.
type progress struct {
	to          io.Writer // nil unless it is a terminal
	doing       string
	done, total int64
	shown       time.Time
}

func (e *env) progress(doing string, total int64) *progress {
	p := &progress{doing: doing, total: total}
	if e.watched {
		p.to = e.warnings
	}
	return p
}

func (p *progress) Write(b []byte) (int, error) {
	if p.to == nil {
		return len(b), nil
	}
	if p.total == 0 { // a backup begins with its size
		if r, err := backup.NewReader(bytes.NewReader(b)); err == nil {
			p.total = r.Size
		}
	}
	if p.done += int64(len(b)); time.Since(p.shown) > 200*time.Millisecond {
		p.shown = time.Now()
		_, _ = fmt.Fprintf(p.to, "\r%s: %s of %s\x1b[K", p.doing, inUnits(min(p.done, cmp.Or(p.total, p.done))), inUnits(p.total))
	}
	return len(b), nil
}

func (p *progress) end() {
	if p.to != nil {
		_, _ = io.WriteString(p.to, "\r\x1b[K")
	}
}

func inUnits(size int64) string {
	for i, unit := range []string{"GiB", "MiB", "KiB"} {
		if one := int64(1) << (30 - 10*i); size >= one {
			return fmt.Sprintf("%.1f %s", float64(size)/float64(one), unit)
		}
	}
	return fmt.Sprint(size, " bytes")
}
