package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

type jsonFlag struct {
	JSON bool `help:"Print JSON."`
}

func writeJSON[T any](w io.Writer, value T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// escape quotes the characters that a terminal would act on, as IDs and addresses may hold anything.
func escape(text string) string {
	var b strings.Builder
	for _, r := range text {
		if strconv.IsGraphic(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

// say prints one line.
func (e *env) say(format string, args ...any) error {
	_, err := fmt.Fprintln(e.out, escape(fmt.Sprintf(format, args...)))
	return err
}

var (
	goodWords = regexp.MustCompile(`✓ \w+`)
	badWords  = regexp.MustCompile(`✕ \w+`)
)

// show prints sections. Colour comes after the layout, which would count its codes as text.
func (e *env) show(sections *bytes.Buffer) error {
	text := strings.TrimRight(sections.String(), "\n") + "\n"
	if e.colour {
		text = badWords.ReplaceAllString(goodWords.ReplaceAllString(text, "\x1b[32m$0\x1b[0m"), "\x1b[1;31m$0\x1b[0m")
	}
	_, err := io.WriteString(e.out, text)
	return err
}

// writeSection writes a table under a title, or nothing if it has no rows.
func writeSection(w *bytes.Buffer, title string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	w.WriteString(escape(title) + "\n")
	// A wider cell pushes the rest of its own row aside, or every row would be padded to its size.
	const widest = 120
	widths := map[int]int{}
	for _, row := range rows {
		for i := range row {
			row[i] = escape(row[i])
			if width := utf8.RuneCountInString(row[i]); width <= widest && i < len(row)-1 {
				widths[i] = max(widths[i], width)
			}
		}
	}
	for _, row := range rows {
		for i, cell := range row[:len(row)-1] {
			fmt.Fprintf(w, "  %-*s", widths[i], cell)
		}
		w.WriteString("  " + row[len(row)-1] + "\n")
	}
	w.WriteString("\n")
}

// roundDuration rounds a duration for reading.
func roundDuration(d time.Duration) string {
	if d < time.Second {
		return max(0, d).Round(time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}
