package foreign

import (
	"bytes"
	"encoding/json"
	"regexp"
	"strconv"
	"strings"
)

// What the command lines print is turned into JSON line for line, so that one reader serves both
// and its errors name the right line.

var (
	colours = regexp.MustCompile(`\x1b\[[\d;]*m`)
	blanks  = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u00a0", " ")
)

// asPrinted undoes what a terminal or a web page does to a copy, where a key would otherwise be
// skipped as unknown.
func asPrinted(text []byte) []byte {
	return []byte(blanks.Replace(string(colours.ReplaceAll(text, nil))))
}

// outlineAsJSON turns lines of "Key: value" into maps, nested by their indentation. A line without a
// value, such as an ID in a list, becomes a key too.
func outlineAsJSON(text []byte) []byte {
	const deepest = 20
	out := bytes.NewBufferString("{")
	var open []int // the indentation of the lines whose maps are open
	last, lastIndent, breaks := "", 0, 0
	finish := func(indent int) { // only the next line tells whether the last has a map
		if last == "" {
			return
		}
		if indent > lastIndent && len(open) < deepest {
			out.WriteString(quote(strings.TrimSuffix(last, ":")) + ":{")
			open = append(open, lastIndent)
			return
		}
		key, value := keyAndValue(last)
		out.WriteString(quote(key) + ":" + quote(value))
		for ; len(open) > 0 && open[len(open)-1] >= indent; open = open[:len(open)-1] {
			out.WriteString("}")
		}
		if indent >= 0 {
			out.WriteString(",")
		}
	}
	for line := range strings.Lines(string(text)) {
		if content := strings.TrimSpace(line); content != "" {
			indent := strings.Index(line, content)
			if len(open) == 0 && strings.Contains(last, ": ") { // a copy may have lost the blanks before its first line
				lastIndent = indent
			}
			finish(indent)
			out.WriteString(strings.Repeat("\n", breaks))
			last, lastIndent, breaks = content, indent, 0
		}
		breaks++
	}
	finish(-1)
	return append(out.Bytes(), '}')
}

func keyAndValue(line string) (key, value string) {
	if quoted, err := strconv.QuotedPrefix(line); err == nil { // Consul's Meta
		return unquote(quoted), unquote(strings.TrimLeft(line[len(quoted):], ": "))
	}
	key, value, _ = strings.Cut(strings.ReplaceAll(line, "\t", " ")+" ", ": ")
	return strings.TrimSpace(key), value
}

var (
	settingsTable = regexp.MustCompile(`(?mi)^\s*(cleanupdeadservers\s*=|cleanup[ _]dead[ _]servers\s+\w)`)
	settingsRow   = regexp.MustCompile(`^(\w+)\s*=\s*(.*)$|^(.*\S)\s+(\S+)$`)
	settingsHead  = regexp.MustCompile(`(?i)^(key\s+value|[-\s]*|[$#].*)$`)
)

// tableAsJSON turns Consul's "Key = value" and Vault's two columns into a map.
func tableAsJSON(text []byte) []byte {
	out, comma := bytes.NewBufferString("{"), ""
	for line := range strings.Lines(string(text)) {
		line = strings.TrimSpace(line)
		if !settingsHead.MatchString(line) {
			key, value := line, ""
			if m := settingsRow.FindStringSubmatch(line); m != nil {
				key, value = m[1]+m[3], unquote(m[2]+m[4])
			}
			out.WriteString(comma + quote(key) + ":" + quote(value))
			comma = ","
		}
		out.WriteString("\n")
	}
	return append(out.Bytes(), '}')
}

func quote(text string) string {
	quoted, _ := json.Marshal(text) // a string always marshals
	return string(quoted)
}

func unquote(text string) string {
	if inside, err := strconv.Unquote(text); err == nil {
		return inside
	}
	return text
}
