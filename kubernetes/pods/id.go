package pods

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/raft"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot/kubernetes/internal/set"
)

// IDAnnotation on a volume claim is the ID of its server. It is for a claim that has been made again
// for a volume with state, as by a restore, and for a cluster whose servers have IDs already.
const IDAnnotation = "autopilot.raft/id"

var idKey = []byte("autopilot-pod-id")

// ID returns the ID of the server in a pod, for raft's LocalID. It is the pod's name and the start of
// its volume claim's UID, as in "db-0-3f2a9c1e", so a pod with a new claim is a new server.
//
// The ID is kept in stable, which must be on that volume. So a server can restart while the API
// server is down, and one server's state is never started under another's ID.
func (d *Delegate) ID(ctx context.Context, pod string, stable raft.StableStore) (raft.ServerID, error) {
	stored, err := stable.Get(idKey)
	if err != nil && err.Error() != "not found" { // raft too knows that error by its text
		return "", fmt.Errorf("pods: reading the stored ID: %w", err)
	}
	id, err := d.askID(ctx, pod)
	switch {
	case err != nil && len(stored) > 0:
		d.options.Logger.Warn("going by the stored ID", "id", string(stored), "error", err)
		return raft.ServerID(stored), nil
	case err != nil:
		return "", fmt.Errorf("pods: %w", err)
	case len(stored) == 0:
		if err := stable.Set(idKey, []byte(id)); err != nil {
			return "", fmt.Errorf("pods: storing the ID: %w", err)
		}
	case string(stored) != string(id):
		return "", fmt.Errorf("pods: the volume of %s has the state of the server %q, and its claim is for %q; "+
			"if that server runs nowhere else, annotate the claim with %s=%s; if it does, this volume is a copy, and can be emptied", pod, stored, id, IDAnnotation, stored)
	}
	return id, nil
}

func (d *Delegate) askID(ctx context.Context, pod string) (raft.ServerID, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	s, err := d.api.Read(ctx)
	if err != nil {
		return "", err
	}
	ids, err := d.ids(ctx, s, []string{pod})
	if err == nil && ids[pod] == "" {
		err = fmt.Errorf("the StatefulSet %s has no volume claim for the pod %q", s.Name, pod)
	}
	return ids[pod], err
}

// ids returns the IDs of those pods that have a claim.
func (d *Delegate) ids(ctx context.Context, s set.Set, pods []string) (map[string]raft.ServerID, error) {
	var volumes []string
	for _, template := range s.Spec.VolumeClaimTemplates {
		volumes = append(volumes, template.Name)
	}
	volume := d.options.Volume
	if volume == "" && len(volumes) == 1 {
		volume = volumes[0]
	}
	if !slices.Contains(volumes, volume) {
		return nil, fmt.Errorf("the option Volume is %q, and must name one of the StatefulSet's volumeClaimTemplates: %q", volume, volumes)
	}
	// Not by label, which a claim lacks that was made ahead of its pod, as from a snapshot.
	claims, err := d.api.Core.PersistentVolumeClaims(d.api.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("listing the volume claims: %w", err)
	}
	ids := map[string]raft.ServerID{}
	for i := range claims.Items {
		claim := &claims.Items[i]
		if pod, found := strings.CutPrefix(claim.Name, volume+"-"); found && slices.Contains(pods, pod) {
			ids[pod] = raft.ServerID(cmp.Or(claim.Annotations[IDAnnotation], fmt.Sprintf("%s-%.8s", pod, claim.UID)))
		}
	}
	return ids, nil
}
