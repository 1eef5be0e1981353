package pods

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"

	"github.com/hashicorp/raft"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/kubernetes/internal/set"
)

// list has a server for each pod that is there or should be. So one between two pods is failed, and keeps
// its place for DeadServerThreshold, where one that is missing from the list would have only StaleGrace.
func (d *Delegate) list(ctx context.Context, s set.Set) ([]autopilot.Server, error) {
	names := s.Wanted()
	for _, pod := range s.Pods {
		if !slices.Contains(names, pod.Name) {
			names = append(names, pod.Name)
		}
	}
	ids, err := d.watchedIDs(ctx, s)
	if err != nil {
		return nil, err
	}
	if err := d.readZones(ctx, s); err != nil {
		return nil, err
	}
	var servers []autopilot.Server
	for _, name := range names {
		switch pod := s.Pod(name); {
		case ids[name] != "":
			servers = append(servers, d.record(ids[name], pod))
		case pod != nil && set.Running(pod):
			return nil, fmt.Errorf("the pod %s runs, and its volume claim is gone; delete the pod", name)
		}
	}
	slices.SortFunc(servers, func(a, b autopilot.Server) int { return cmp.Compare(a.ID, b.ID) })
	return servers, nil
}

// record describes a server, whose pod may be nil.
func (d *Delegate) record(id raft.ServerID, pod *corev1.Pod) autopilot.Server {
	last, _ := d.last(id)
	srv := autopilot.Server{ID: id, Address: cmp.Or(last.Address, noAddress(id)), Status: autopilot.StatusFailed, Tags: last.Tags}
	if pod == nil {
		return srv
	}
	srv.Tags = map[string]string{}
	maps.Copy(srv.Tags, pod.Labels)
	delete(srv.Tags, ZoneTag)
	if zone := cmp.Or(d.zones[zoneKeyOf(pod)].value, last.Tags[ZoneTag]); zone != "" {
		srv.Tags[ZoneTag] = zone
	}
	if set.HasIP(pod) {
		srv.Address = raft.ServerAddress(net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(d.options.Port)))
	}
	if set.Running(pod) {
		srv.Status = autopilot.StatusAlive
	}
	return srv
}

// noAddress is the address of a failed server that has never been seen at one. Raft is never given it.
func noAddress(id raft.ServerID) raft.ServerAddress { return raft.ServerAddress(id + ".invalid:0") }

// A zoneKey is a pod on its Node.
type zoneKey struct {
	pod  types.UID
	node string
}

func zoneKeyOf(pod *corev1.Pod) zoneKey { return zoneKey{pod.UID, pod.Spec.NodeName} }

// readZones reads a Node once for each pod. One that has no zone is watched, as it may get one after it has joined.
func (d *Delegate) readZones(ctx context.Context, s set.Set) error {
	wanted := map[zoneKey]bool{}
	for _, pod := range s.Pods {
		p := zoneKeyOf(pod)
		wanted[p] = true
		if known := d.zones[p]; known.isGood() || known != nil && (known.value != "" || p.node == "") {
			continue
		}
		zone, err := d.readZone(ctx, p.node)
		if err != nil {
			return fmt.Errorf("reading the zone of %s: %w", pod.Name, err)
		}
		d.zones[p] = zone
	}
	for p, zone := range d.zones {
		if !wanted[p] {
			zone.stop()
			delete(d.zones, p)
		}
	}
	return nil
}

func (d *Delegate) readZone(ctx context.Context, name string) (*watched[string], error) {
	if name == "" {
		return &watched[string]{stop: func() {}}, nil
	}
	node, err := d.api.Core.Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return nil, err
	} else if err == nil && node.Labels[corev1.LabelTopologyZone] != "" {
		return &watched[string]{value: node.Labels[corev1.LabelTopologyZone], stop: func() {}}, nil
	}
	return watching(d, "", func(ctx context.Context) (watch.Interface, error) {
		// From version 0 it begins with the cached Node. With no version, some API servers wait 3 s for their cache and give up.
		return d.api.Core.Nodes().Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: "0"})
	}, func(e watch.Event) bool {
		node, ok := e.Object.(*corev1.Node)
		return ok && node.Labels[corev1.LabelTopologyZone] != ""
	}), nil
}
