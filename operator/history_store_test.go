package operator_test

import (
	"context"
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/autopilot/autopilot/operator"
	"github.com/autopilot/autopilot/testing/cluster"
)

func TestAFullOrHungStoreHoldsUpNothing(t *testing.T) {
	overNight(t, three, func(n *night) {
		t, mended := n.t, make(chan struct{})
		n.disk("a").fail(func() error { <-mended; return nil })
		n.disk("b").fail(func() error { return errors.New("no space left on device") })
		began := time.Now()
		require.Equal(t, http.StatusNoContent, n.ask("a", "ann", "POST /v1/autopilot/pause", ""))
		require.Equal(t, http.StatusNoContent, n.ask("b", "bob", "POST /v1/autopilot/resume", ""))
		assert.Less(t, time.Since(began), time.Second)
		assert.Len(t, n.events("c", began), 2)
		time.Sleep(6 * time.Second)
		assert.Contains(t, n.notices("a"), "its store has not answered")
		assert.Contains(t, n.notices("b"), "saving: no space left on device")

		n.disk("b").fail(nil)
		time.Sleep(10 * time.Second)
		assert.Empty(t, n.notices("b"))
		assert.Contains(t, n.disk("b").text(), "bob")

		began = time.Now()
		n.hosts["a"].stop()
		assert.LessOrEqual(t, time.Since(began), time.Second)
		close(mended)
	})
}

func TestWhatCannotBeLoadedIsNotReplaced(t *testing.T) {
	overNight(t, three[:1], func(n *night) {
		t, d := n.t, n.disk("a")
		n.ask("a", "ann", "POST /v1/autopilot/pause", "")
		n.kill("a")
		failures := 3
		d.fail(func() error {
			failures--
			if failures >= 0 {
				return errors.New("input/output error")
			}
			return nil
		})
		n.restart("a")
		assert.Contains(t, n.notices("a"), "loading: input/output error")
		time.Sleep(20 * time.Second)
		assert.Regexp(t, `(?s)ann.*a leads`, d.text())

		n.kill("a")
		d.locked(func() { d.data = []byte("another file\n") })
		n.restart("a")
		time.Sleep(10 * time.Second)
		assert.Contains(t, n.notices("a"), "is no history")
		assert.Equal(t, "another file\n", d.text())
	})
}

// Every later release must read this, so never write it again.
const storedHistory = `{"time":"1999-12-31T23:00:00Z","term":1,"recorder":"a","kind":"config","summary":"paused: false → true","reason":"asked by ann with POST /v1/autopilot/pause","request":"POST /v1/autopilot/pause","caller":"ann","changes":[{"key":"paused","old":"false","new":"true"}],"order":1,"settings":{"paused":"true"}}
{"time":"1999-12-31T22:00:05Z","term":1,"recorder":"a","kind":"hold","summary":"remove c is no longer held by grace","servers":["c"],"since":"1999-12-31T22:00:00Z","ended":true,"action":"remove","rule":"grace","order":2}
`

func TestAStoredHistoryOpensDespiteATornLine(t *testing.T) {
	overNight(t, three[:1], func(n *night) {
		n.kill("a")
		n.disk("a").data = []byte("\ufeff" + storedHistory + "\r\n" + `{"time":"1999-12-31T23:0`)
		n.restart("a")
		at := func(clock string) time.Time {
			parsed, _ := time.Parse(time.DateTime, "1999-12-31 "+clock)
			return parsed
		}
		assert.Equal(n.t, []operator.Event{{
			Time: at("23:00:00"), Term: 1, Recorder: "a", Kind: operator.EventConfig, Summary: "paused: false → true", Reason: "asked by ann with POST /v1/autopilot/pause",
			Request: "POST /v1/autopilot/pause", Caller: "ann", Changes: []operator.ConfigChange{{Key: "paused", Old: "false", New: "true"}},
		}, { // the clock had been set back
			Time: at("22:00:05"), Term: 1, Recorder: "a", Kind: operator.EventHold, Summary: "remove c is no longer held by grace",
			Servers: three[2:], Since: at("22:00:00"), Ended: true, Action: "remove", Rule: "grace",
		}}, n.events("a", ever)[:2])
		assert.Contains(n.t, n.notices("a"), "damaged lines were skipped in this server's stored history: 1")
	})
}

func TestHistoryFileIsReplacedWholeOrNotAtAll(t *testing.T) {
	path := filepath.Join(t.TempDir(), "history.jsonl")
	file := operator.HistoryFile(path)
	loads := func(want string) {
		data, err := file.Load()
		require.NoError(t, err)
		assert.Equal(t, want, string(data))
	}
	loads("")
	require.NoError(t, os.WriteFile(path+".new", []byte("left by a crash"), 0o600))
	require.NoError(t, file.Save([]byte("one")))
	loads("one")
	require.NoError(t, os.Mkdir(path+".new", 0o700))
	require.Error(t, file.Save([]byte("two")))
	loads("one")
}

func TestAHistoryThatIsCutInItsFirstLineIsSetAside(t *testing.T) {
	for _, cut := range []string{storedHistory[:3], storedHistory[:60], "\x00\x00\x00"} {
		path := filepath.Join(t.TempDir(), "history.jsonl")
		require.NoError(t, os.WriteFile(path, []byte(cut), 0o600))
		synctest.Test(t, func(t *testing.T) {
			c := cluster.Start(t, cluster.Options{Servers: cluster.Servers("a")})
			h, err := operator.NewHandler(c.Node("a").Autopilot, operator.Options{ID: "a", Store: c.List, History: operator.HistoryFile(path)})
			require.NoError(t, err)
			ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
			defer cancel()
			h.Run(ctx)
		})
		aside, err := os.ReadFile(path + ".damaged")
		require.NoError(t, err)
		assert.Equal(t, cut, string(aside))
		stored, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Regexp(t, `(?s)is set aside as history.jsonl.damaged.*a leads`, string(stored))
	}
}
