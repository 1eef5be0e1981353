package pods

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/raft"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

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
	c, err := d.readClaims(ctx, s)
	if err == nil && c.ids[pod] == "" {
		err = fmt.Errorf("the StatefulSet %s has no volume claim for the pod %q", s.Name, pod)
	}
	return c.ids[pod], err
}

// claims are the StatefulSet's volume claims at one moment.
type claims struct {
	ids     map[string]raft.ServerID // by the pod's name
	prefix  string                   // of their names, before the pod's
	version string
	pods    []types.UID // that were there before they were read
}

// watchedIDs reads the claims again for each new pod, as the watch may have yet to report that pod's.
func (d *Delegate) watchedIDs(ctx context.Context, s set.Set) (map[string]raft.ServerID, error) {
	if d.claims.isGood() && !slices.ContainsFunc(s.Pods, func(p *corev1.Pod) bool { return !slices.Contains(d.claims.value.pods, p.UID) }) {
		return d.claims.value.ids, nil
	}
	c, err := d.readClaims(ctx, s)
	if err != nil {
		return nil, err
	}
	if d.claims != nil {
		d.claims.stop()
	}
	d.claims = watching(d, c, func(ctx context.Context) (watch.Interface, error) {
		return d.api.Core.PersistentVolumeClaims(d.api.Namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: c.version})
	}, func(e watch.Event) bool {
		claim, ok := e.Object.(*corev1.PersistentVolumeClaim)
		return ok && d.podOf(claim, c.prefix) != ""
	})
	return c.ids, nil
}

// podOf goes by the name, and not by a label, which a claim lacks that was made ahead of its pod, as from a snapshot.
func (d *Delegate) podOf(claim *corev1.PersistentVolumeClaim, prefix string) string {
	pod, found := strings.CutPrefix(claim.Name, prefix)
	if _, ours := d.api.Ordinal(pod); found && ours {
		return pod
	}
	return ""
}

func (d *Delegate) readClaims(ctx context.Context, s set.Set) (claims, error) {
	var volumes []string
	for _, template := range s.Spec.VolumeClaimTemplates {
		volumes = append(volumes, template.Name)
	}
	volume := d.options.Volume
	if volume == "" && len(volumes) == 1 {
		volume = volumes[0]
	}
	if !slices.Contains(volumes, volume) {
		return claims{}, fmt.Errorf("the option Volume is %q, and must name one of the StatefulSet's volumeClaimTemplates: %q", volume, volumes)
	}
	c := claims{ids: map[string]raft.ServerID{}, prefix: volume + "-"}
	for _, pod := range s.Pods {
		c.pods = append(c.pods, pod.UID)
	}
	for page := (metav1.ListOptions{Limit: 500}); c.version == "" || page.Continue != ""; {
		list, err := d.api.Core.PersistentVolumeClaims(d.api.Namespace).List(ctx, page)
		if err != nil {
			return claims{}, fmt.Errorf("listing the volume claims: %w", err)
		}
		for i := range list.Items {
			claim := &list.Items[i]
			if pod := d.podOf(claim, c.prefix); pod != "" {
				c.ids[pod] = raft.ServerID(cmp.Or(claim.Annotations[IDAnnotation], fmt.Sprintf("%s-%.8s", pod, claim.UID)))
			}
		}
		c.version, page.Continue = cmp.Or(list.ResourceVersion, "0"), list.Continue
	}
	return c, nil
}
