package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"

	"github.com/hashicorp/go-hclog"
)

// asHCLog returns a logger for raft, serf and the autopilot that writes to slog.
func asHCLog(to *slog.Logger) hclog.Logger {
	logger := hclog.NewInterceptLogger(&hclog.LoggerOptions{Output: io.Discard, Level: hclog.Off})
	logger.RegisterSink(slogSink{to})
	return logger
}

type slogSink struct{ *slog.Logger }

func (s slogSink) Accept(name string, from hclog.Level, message string, args ...any) {
	level := slog.Level(from-hclog.Info) * (slog.LevelWarn - slog.LevelInfo) // both have even steps
	for _, arg := range args {
		if err, isError := arg.(error); isError && errors.Is(err, net.ErrClosed) { // as this server stops
			level = slog.LevelDebug
		}
	}
	if !s.Enabled(context.Background(), level) {
		return
	}
	attributes := []any{"component", name}
	for _, arg := range args {
		switch value := arg.(type) {
		case hclog.Format:
			arg = fmt.Sprintf(fmt.Sprint(value[0]), value[1:]...)
		case fmt.Stringer: // which a JSON handler would not call
			arg = fmt.Sprint(value)
		}
		attributes = append(attributes, arg)
	}
	s.Log(context.Background(), level, message, attributes...)
}
