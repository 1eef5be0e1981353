//go:build unix

// Package browser shows the status page in a headless Chromium.
package browser

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// chromium is a headless process, driven over the pipe of its DevTools protocol. It is dear to start, so the tests
// that run together share it.
var chromium struct {
	sync.Mutex
	windows int
	to      *os.File
	from    *os.File
	answers *bufio.Reader
	calls   int
	stop    func()
}

// A Window is one test's view of it.
type Window struct {
	t       *testing.T
	session string
}

// Find returns the path of Chromium. Without one the test is skipped, or fails if $CI is set.
func Find(t *testing.T) string {
	for _, name := range []string{os.Getenv("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	const why = "skipping the status page's test: no Chromium on PATH or in $CHROMIUM"
	require.Empty(t, os.Getenv("CI"), why)
	if tty, err := os.OpenFile("/dev/tty", os.O_WRONLY, 0); err == nil { // go test shows a skip only with -v
		_, _ = fmt.Fprintln(tty, why)
		tty.Close()
	}
	t.Skip(why)
	return ""
}

// Open opens a page until the test ends.
func Open(t *testing.T, program, url string) *Window {
	useChromium(t, program)
	b := &Window{t: t}
	target := b.call("Target.createTarget", `{"url": %q, "newWindow": true}`, url).TargetID
	t.Cleanup(func() { (&Window{t: t}).call("Target.closeTarget", `{"targetId": %q}`, target) })
	b.session = b.call("Target.attachToTarget", `{"targetId": %q, "flatten": true}`, target).SessionID
	return b
}

func useChromium(t *testing.T, program string) {
	chromium.Lock()
	defer chromium.Unlock()
	if chromium.windows == 0 {
		startChromium(t, program)
	}
	chromium.windows++
	t.Cleanup(func() {
		chromium.Lock()
		defer chromium.Unlock()
		chromium.windows--
		if chromium.windows == 0 {
			chromium.stop()
		}
	})
}

func startChromium(t *testing.T, program string) {
	commands, to, err := os.Pipe()
	require.NoError(t, err)
	from, answers, err := os.Pipe()
	require.NoError(t, err)
	profile, err := os.MkdirTemp("", "autopilot-browser")
	require.NoError(t, err)
	cmd := exec.Command(program, "--headless", "--remote-debugging-pipe", "--user-data-dir="+profile, "--disable-gpu", "--disable-quic",
		"--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync", "--hide-scrollbars",
		"--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1") // it can reach nothing else
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--no-sandbox") // it does not start as root otherwise
	}
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{commands, answers}, &syscall.SysProcAttr{Setpgid: true}
	require.NoError(t, cmd.Start())
	commands.Close()
	answers.Close()
	chromium.to, chromium.from, chromium.answers = to, from, bufio.NewReader(from)
	chromium.stop = func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_ = cmd.Wait()
		to.Close()
		from.Close()
		os.RemoveAll(profile)
	}
}

type browserResult struct {
	TargetID, SessionID string
	Data                []byte
	Result              struct{ Value string }
}

func (b *Window) call(method, params string, args ...any) browserResult {
	b.t.Helper()
	chromium.Lock()
	defer chromium.Unlock()
	require.NoError(b.t, chromium.from.SetReadDeadline(time.Now().Add(2*time.Minute)))
	chromium.calls++
	session := ""
	if b.session != "" {
		session = fmt.Sprintf(`"sessionId": %q,`, b.session)
	}
	_, err := fmt.Fprintf(chromium.to, "{\"id\": %d, %s \"method\": %q, \"params\": %s}\x00", chromium.calls, session, method, fmt.Sprintf(params, args...))
	require.NoError(b.t, err)
	for {
		message, err := chromium.answers.ReadBytes(0)
		require.NoError(b.t, err)
		var answer struct {
			ID     int
			Result browserResult
		}
		require.NoError(b.t, json.Unmarshal(message[:len(message)-1], &answer))
		if answer.ID == chromium.calls {
			return answer.Result
		}
	}
}

// Eval returns the value of a JavaScript expression, as a string.
func (b *Window) Eval(expression string) string {
	return b.call("Runtime.evaluate", `{"expression": %q}`, "String("+expression+")").Result.Value
}

// A Sight is the page's text at one instant, as it may be redrawn between two looks.
type Sight struct {
	All     string
	Header  string // if it is in sight
	Present string // all but the history
}

// Look returns what the page has now.
func (b *Window) Look() (seen Sight) {
	_ = json.Unmarshal([]byte(b.Eval(`JSON.stringify({
		All: document.body.textContent,
		Header: (h => h.getBoundingClientRect().top === 0 ? h.textContent : "out of sight")(document.querySelector("header")),
		Present: [...document.querySelectorAll("body > :not(main), main > :not(#past)")].map(e => e.textContent).join(""),
	})`)), &seen) // there is nothing to see until the page has loaded
	return seen
}

// Shows waits until the page has all of the texts, and returns it as it then was.
func (b *Window) Shows(texts ...string) Sight {
	b.t.Helper()
	for end := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		seen := b.Look()
		missing := slices.IndexFunc(texts, func(text string) bool { return !strings.Contains(seen.All, text) })
		if missing < 0 {
			return seen
		}
		require.True(b.t, time.Now().Before(end), "the page lacks %q:\n%s", texts[missing], seen.All)
	}
}

// Resize sets the width in pixels.
func (b *Window) Resize(width int) {
	b.call("Emulation.setDeviceMetricsOverride", `{"width": %d, "height": 300, "deviceScaleFactor": 1, "mobile": false}`, width)
}

// Photograph saves a picture of the whole page, unless dir is empty.
func (b *Window) Photograph(dir, name string) {
	if dir != "" {
		picture := b.call("Page.captureScreenshot", `{"captureBeyondViewport": true}`).Data
		require.NoError(b.t, os.WriteFile(filepath.Join(dir, name+".png"), picture, 0o600))
	}
}

// Prefer sets the colour scheme, light or dark.
func (b *Window) Prefer(scheme string) {
	b.call("Emulation.setEmulatedMedia", `{"features": [{"name": "prefers-color-scheme", "value": %q}]}`, scheme)
}

// FaintTexts lists the texts with less than the contrast of 4.5 that WCAG asks for.
func (b *Window) FaintTexts() string {
	return b.Eval(`(() => {
		const channels = colour => colour.match(/[\d.]+/g).map(Number);
		const linear = c => c <= 10 ? c / 255 / 12.92 : ((c / 255 + .055) / 1.055) ** 2.4;
		const luminance = ([r, g, b]) => .2126 * linear(r) + .7152 * linear(g) + .0722 * linear(b) + .05;
		const behind = e => (c => c[3] === 0 ? behind(e.parentElement) : c)(channels(getComputedStyle(e).backgroundColor));
		const faded = e => e && (getComputedStyle(e).opacity < 1 || faded(e.parentElement));
		return [...document.querySelectorAll("header *, main *")].filter(e => {
			const ratio = luminance(channels(getComputedStyle(e).color)) / luminance(behind(e));
			return [...e.childNodes].some(n => n instanceof Text) && (faded(e) || Math.max(ratio, 1 / ratio) < 4.5);
		}).map(e => e.textContent);
	})()`)
}
