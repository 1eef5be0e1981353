//go:build unix

package operator_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A browser is headless Chromium, driven over the pipe of its DevTools protocol.
type browser struct {
	t       *testing.T
	to      *os.File
	from    *bufio.Reader
	calls   int
	session string
}

func findBrowser(t *testing.T) string {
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

func openBrowser(t *testing.T, program, url string) *browser {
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
	t.Cleanup(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		_ = cmd.Wait()
		to.Close()
		from.Close()
		os.RemoveAll(profile)
	})
	require.NoError(t, from.SetReadDeadline(time.Now().Add(3*time.Minute)))

	b := &browser{t: t, to: to, from: bufio.NewReader(from)}
	target := b.call("Target.createTarget", `{"url": %q}`, url).TargetID
	b.session = b.call("Target.attachToTarget", `{"targetId": %q, "flatten": true}`, target).SessionID
	return b
}

type browserResult struct {
	TargetID, SessionID string
	Data                []byte
	Result              struct{ Value string }
}

func (b *browser) call(method, params string, args ...any) browserResult {
	b.t.Helper()
	b.calls++
	session := ""
	if b.session != "" {
		session = fmt.Sprintf(`"sessionId": %q,`, b.session)
	}
	_, err := fmt.Fprintf(b.to, "{\"id\": %d, %s \"method\": %q, \"params\": %s}\x00", b.calls, session, method, fmt.Sprintf(params, args...))
	require.NoError(b.t, err)
	for {
		message, err := b.from.ReadBytes(0)
		require.NoError(b.t, err)
		var answer struct {
			ID     int
			Result browserResult
		}
		if require.NoError(b.t, json.Unmarshal(message[:len(message)-1], &answer)); answer.ID == b.calls {
			return answer.Result
		}
	}
}

func (b *browser) eval(expression string) string {
	return b.call("Runtime.evaluate", `{"expression": %q}`, "String("+expression+")").Result.Value
}

// shows waits until the page has all of the texts.
func (b *browser) shows(texts ...string) {
	b.t.Helper()
	for end := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		page, missing := b.eval("document.body?.textContent"), ""
		for _, text := range texts {
			if !strings.Contains(page, text) {
				missing = text
			}
		}
		if missing == "" {
			return
		}
		require.True(b.t, time.Now().Before(end), "the page lacks %q:\n%s", missing, page)
	}
}

func (b *browser) resize(width int) {
	b.call("Emulation.setDeviceMetricsOverride", `{"width": %d, "height": 300, "deviceScaleFactor": 1, "mobile": false}`, width)
}

func (b *browser) photograph(dir, name string) {
	if dir != "" {
		picture := b.call("Page.captureScreenshot", `{"captureBeyondViewport": true}`).Data
		require.NoError(b.t, os.WriteFile(filepath.Join(dir, name+".png"), picture, 0o600))
	}
}

// prefer sets the colour scheme, light or dark.
func (b *browser) prefer(scheme string) {
	b.call("Emulation.setEmulatedMedia", `{"features": [{"name": "prefers-color-scheme", "value": %q}]}`, scheme)
}

// faintTexts lists the texts with less than the contrast of 4.5 that WCAG asks for.
func (b *browser) faintTexts() string {
	return b.eval(`(() => {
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
