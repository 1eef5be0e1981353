package safety_test

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/testing/cluster"
)

// A distortion stands between the truth and the Delegate's answer.
type distortion func(context.Context, []autopilot.Server) ([]autopilot.Server, error)

func (s *simulation) distort(d distortion) {
	s.mu.Lock()
	s.distortion = d
	s.mu.Unlock()
	s.c.List.Drop() // signals a change
}

// distortions returns each kind by its name. past is the list when it begins.
func distortions(past []autopilot.Server, id, other raft.ServerID) map[string]distortion {
	editing := func(edit func(*autopilot.Server)) distortion {
		return func(_ context.Context, list []autopilot.Server) ([]autopilot.Server, error) {
			for i := range list {
				if list[i].ID == id || list[i].ID == other {
					edit(&list[i])
				}
			}
			return list, nil
		}
	}
	keeping := func(keep bool) distortion {
		return func(_ context.Context, list []autopilot.Server) ([]autopilot.Server, error) {
			return slices.DeleteFunc(list, func(srv autopilot.Server) bool { return (srv.ID == id || srv.ID == other) != keep }), nil
		}
	}
	return map[string]distortion{
		"stays as it is now": func(context.Context, []autopilot.Server) ([]autopilot.Server, error) { return past, nil },
		"is slow": func(ctx context.Context, list []autopilot.Server) ([]autopilot.Server, error) {
			select {
			case <-time.After(700 * time.Millisecond):
			case <-ctx.Done():
			}
			return list, nil
		},
		"fails":            func(context.Context, []autopilot.Server) ([]autopilot.Server, error) { return nil, errors.New("down") },
		"lacks":            keeping(false),
		"has only":         keeping(true),
		"says failed of":   editing(func(srv *autopilot.Server) { srv.Status = autopilot.StatusFailed }),
		"says left of":     editing(func(srv *autopilot.Server) { srv.Status = autopilot.StatusLeft }),
		"has misaddressed": editing(func(srv *autopilot.Server) { srv.Address += "-wrong" }),
	}
}

// unreliable is a Delegate that distorts the List, and notes what it told its autopilot.
type unreliable struct {
	*cluster.List
	simulation *simulation
	knowledge  *knowledge
}

func (u unreliable) KnownServers(ctx context.Context) ([]autopilot.Server, error) {
	u.simulation.mu.Lock()
	distort := u.simulation.distortion
	u.simulation.mu.Unlock()
	list, err := u.List.KnownServers(ctx)
	if distort != nil {
		list, err = distort(ctx, list)
	}
	u.knowledge.told(list)
	return list, err
}
