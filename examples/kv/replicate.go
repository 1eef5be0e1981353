package main

import (
	"context"
	"encoding/json"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
)

// apply commits a command on the leader, and reports whether it took effect.
func (s *server) apply(ctx context.Context, c command) (bool, error) {
	c.Format = format
	data, err := json.Marshal(c)
	if err != nil {
		return false, err
	}
	future := s.raft.Apply(data, time.Second)
	if err := await(ctx, future); err != nil {
		return false, err
	}
	return future.Response().(bool), nil
}

// await waits for a future, as raft's timeouts bound only the enqueueing.
func await(ctx context.Context, f raft.Future) error {
	done := make(chan error, 1)
	go func() { done <- f.Error() }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// configStore is an autopilot.ConfigStore in the FSM.
type configStore struct {
	server *server
	first  autopilot.Config
	file   []byte // of --config
}

func (c *configStore) Load(context.Context) (autopilot.Config, uint64, error) {
	config, index, err := c.server.fsm.config()
	if index == 0 {
		return c.first, 0, nil
	}
	return config, index, err
}

func (c *configStore) CompareAndSet(ctx context.Context, config autopilot.Config, index uint64) (bool, error) {
	data, err := json.Marshal(config)
	if err != nil {
		return false, err
	}
	return c.server.apply(ctx, command{Op: opConfig, Config: data, Index: index})
}

// storeFirst has the first leader store its Config, which every server goes by from then on.
func (c *configStore) storeFirst(ctx context.Context) {
	for sleep(ctx, 100*time.Millisecond) {
		if _, index, _ := c.server.fsm.config(); index > 0 {
			return
		}
		if c.server.raft.State() == raft.Leader {
			if _, err := c.CompareAndSet(ctx, c.first, 0); err != nil {
				c.server.log.Warn("could not store the first Config yet", "error", err)
			}
		}
	}
}
