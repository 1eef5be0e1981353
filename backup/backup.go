// Package backup writes and reads backup files. A backup is a snapshot of a raft cluster's FSM, with the cluster, index
// and time that it came from, and a checksum. Both directions are streamed.
//
// Operators use `autopilot backup`. A program calls [Save] on its leader, and node.Node.Restore to put a backup back.
//
// A file has four parts:
//
//	autopilot backup 1                                              the format's version
//	{"cluster":"…","index":7,"term":2,"time":"…","size":3} 1a2b3c4d  the Info, and its CRC-32 in hex
//	abc                                                             the snapshot, of Size bytes
//	0123…                                                           the SHA-256 of all that comes before, in hex, and a newline
package backup

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"hash/crc32"
	"io"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot/internal/raftops"
)

const (
	magic  = "autopilot backup "
	format = 1
)

// Info says what a backup is of.
type Info struct {
	// Cluster is the identity of the cluster, if it had one.
	Cluster string `json:"cluster"`
	// Index and Term are those of the last log entry that the backup has.
	Index uint64 `json:"index"`
	Term  uint64 `json:"term"`
	// Time is when it was begun, by the leader's clock. It has every write that was acknowledged before then.
	Time time.Time `json:"time"`
	// Size is that of the snapshot, in bytes.
	Size int64 `json:"size"`
}

// ErrInvalid is in every error that is the fault of a file.
var ErrInvalid = errors.New("the backup cannot be used")

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// Save has the leader take a snapshot, and writes it to w. The cluster is its identity, as in Autopilot.Standing.
// On a follower it returns raft.ErrNotLeader. It writes nothing before it has the snapshot.
func Save(ctx context.Context, w io.Writer, r *raft.Raft, cluster string) (Info, error) {
	info := Info{Cluster: cluster, Time: time.Now().UTC().Truncate(time.Second)}
	// The barrier shows that no other leader has acknowledged anything, and that the FSM has all that this one has.
	if err := raftops.Await(ctx, func() raft.Future { return r.Barrier(0) }); err != nil {
		return info, err
	}
	taken := make(chan raft.SnapshotFuture, 1)
	if err := raftops.Await(ctx, func() raft.Future { f := r.Snapshot(); taken <- f; return f }); err != nil {
		return info, fmt.Errorf("taking a snapshot: %w", err)
	}
	meta, snapshot, err := (<-taken).Open()
	if err != nil {
		return info, fmt.Errorf("opening the snapshot: %w", err)
	}
	defer snapshot.Close()
	info.Index, info.Term, info.Size = meta.Index, meta.Term, meta.Size
	return info, write(w, info, snapshot)
}

func write(w io.Writer, info Info, snapshot io.Reader) error {
	sum := sha256.New()
	both := io.MultiWriter(w, sum)
	line, err := json.Marshal(info)
	if err == nil {
		_, err = fmt.Fprintf(both, "%s%d\n%s %08x\n", magic, format, line, crc32.ChecksumIEEE(line))
	}
	if err == nil {
		_, err = io.CopyN(both, snapshot, info.Size)
	}
	if err == nil {
		_, err = w.Write(trailer(sum))
	}
	return err
}

func trailer(sum hash.Hash) []byte { return fmt.Appendf(nil, "%x\n", sum.Sum(nil)) }

// A Reader gives the snapshot in a backup. It returns io.EOF only once it has found the whole file sound, so use
// nothing that it has given until then, or call Inspect first.
type Reader struct {
	Info

	from *bufio.Reader
	sum  hash.Hash
	left int64
	err  error
}

// NewReader reads the beginning of a backup.
func NewReader(from io.Reader) (*Reader, error) {
	r := &Reader{from: bufio.NewReader(from), sum: sha256.New()}
	switch start, err := r.from.Peek(len(magic)); {
	case err != nil && !errors.Is(err, io.EOF):
		return nil, err
	case len(start) == 0:
		return nil, invalid("it is empty")
	case !strings.HasPrefix(magic, string(start)):
		return nil, invalid("it does not begin with %q, so it is another kind of file, is compressed, or is damaged", strings.TrimSpace(magic))
	}
	line, err := r.line()
	if err != nil {
		return nil, err
	}
	switch version, err := strconv.ParseUint(line[len(magic):], 10, 32); {
	case err != nil || version == 0:
		return nil, invalid("its first line is damaged, as by a program that took it for text")
	case version > format:
		return nil, invalid("it has the format %d, and this release reads only %d; use a later release", version, format)
	}
	if line, err = r.line(); err != nil {
		return nil, err
	}
	text := []byte(line[:max(0, strings.LastIndexByte(line, ' '))])
	if line != fmt.Sprintf("%s %08x", text, crc32.ChecksumIEEE(text)) || json.Unmarshal(text, &r.Info) != nil || r.Size < 0 {
		return nil, invalid("its second line is damaged")
	}
	r.left = r.Size
	return r, nil
}

func (r *Reader) line() (string, error) {
	line, err := r.from.ReadSlice('\n')
	switch {
	case errors.Is(err, io.EOF):
		return "", invalid("it is cut short in its first lines")
	case errors.Is(err, bufio.ErrBufferFull):
		return "", invalid("its first lines are damaged")
	case err != nil:
		return "", err
	}
	r.sum.Write(line)
	return string(line[:len(line)-1]), nil
}

func (r *Reader) Read(b []byte) (int, error) {
	if r.err == nil && r.left == 0 {
		r.err = r.finish()
	}
	if r.err != nil {
		return 0, r.err
	}
	n, err := r.from.Read(b[:min(int64(len(b)), r.left)])
	r.sum.Write(b[:n])
	r.left, r.err = r.left-int64(n), err
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		r.err = invalid("it is cut short, after %d of %d bytes of data", r.Size-r.left, r.Size)
	}
	return n, r.err
}

func (r *Reader) finish() error {
	want := trailer(r.sum)
	switch got, err := io.ReadAll(io.LimitReader(r.from, int64(len(want))+1)); {
	case err != nil:
		return err
	case len(got) < len(want):
		return invalid("it is cut short, in its checksum")
	case !bytes.HasPrefix(got, want):
		return invalid("it is damaged: its checksum does not match")
	case len(got) > len(want):
		return invalid("something follows its end")
	}
	return io.EOF
}

// Inspect reads a whole backup, and returns an error unless it is sound.
func Inspect(from io.Reader) (Info, error) {
	r, err := NewReader(from)
	if err != nil {
		return Info{}, err
	}
	_, err = io.Copy(io.Discard, r)
	return r.Info, err
}
