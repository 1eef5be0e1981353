package gossip

import (
	"io"
	"log"
	"strconv"
	"strings"

	"github.com/hashicorp/go-hclog"
)

func serfLogger(to hclog.Logger) *log.Logger {
	return log.New(serfLog{to, to.StandardWriter(&hclog.StandardLoggerOptions{InferLevels: true})}, "", 0)
}

// A serfLog keeps serf's lines plain text. They have the names that other members chose, and hclog
// escapes only the values of a message.
type serfLog struct {
	logger  hclog.Logger
	leveled io.Writer
}

func (l serfLog) Write(line []byte) (int, error) {
	var text strings.Builder
	for _, r := range strings.TrimRight(string(line), " \t\n") {
		if strconv.IsGraphic(r) {
			text.WriteRune(r)
		} else {
			text.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	if strings.Contains(text.String(), routine) {
		l.logger.Debug(text.String())
		return len(line), nil
	}
	_, err := io.WriteString(l.leveled, text.String())
	return len(line), err
}
