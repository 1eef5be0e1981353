//go:build linux

package scenario

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/autopilot/autopilot/internal/durable"
)

// startContainer runs a pod's command with the pod's arguments. With no container around it, paths
// lead to the test's folder, "every interface" is the pod's IP, a Service's name is its pods' IPs,
// and the service account comes as a kubeconfig.
func (k *kubelet) startContainer(ctx context.Context, s *sandbox) (*process, error) {
	container := s.pod.Spec.Containers[0]
	env, replacer, extra, err := k.prepare(ctx, s)
	if err != nil {
		return nil, err
	}
	var args []string
	for _, arg := range container.Args {
		target, joins := strings.CutPrefix(arg, "--join=")
		if !joins {
			args = append(args, replacer.Replace("=" + arg)[1:])
			continue
		}
		name, port, _ := strings.Cut(target, ":")
		service, err := plane.core.Services(s.pod.Namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		for _, peer := range k.live(service.Spec.Selector["app"]) {
			if peer.ready || service.Spec.PublishNotReadyAddresses {
				args = append(args, "--join="+peer.ip+":"+port)
			}
		}
	}
	return k.start(s.pod.Name, env, imageOf(s)+container.Command[0], append(args, extra...)...)
}

func imageOf(s *sandbox) string {
	if strings.HasSuffix(s.pod.Spec.Containers[0].Image, ":released") {
		return plane.path("released-image")
	}
	return plane.path("image")
}

// exec does what `kubectl exec` would.
func (w *world) exec(s sandbox, command ...string) *process {
	env, _, _, err := w.kubelet.prepare(w.t.Context(), &s)
	require.NoError(w.t, err)
	p, err := w.start("exec", env, imageOf(&s)+command[0], command[1:]...)
	require.NoError(w.t, err)
	return p
}

// prepare mounts a pod's volumes, and returns its environment, what to replace in its arguments, and what to add to them.
func (k *kubelet) prepare(ctx context.Context, s *sandbox) (env []string, _ *strings.Replacer, extra []string, _ error) {
	container, rewrite := s.pod.Spec.Containers[0], []string{"=:", "=" + s.ip + ":"}
	for _, mount := range container.VolumeMounts {
		volume := s.pod.Spec.Volumes[slices.IndexFunc(s.pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
		path, err := k.mount(ctx, s, volume)
		if err != nil {
			return nil, nil, nil, err
		}
		rewrite = append(rewrite, "="+mount.MountPath, "="+path)
		if volume.Projected != nil {
			extra = append(extra, "--kubeconfig="+path)
		}
	}
	paths := strings.NewReplacer(rewrite...)
	for _, variable := range container.Env {
		value, err := valueOf(ctx, s, variable)
		if err != nil {
			return nil, nil, nil, err
		}
		if variable.ValueFrom == nil {
			value = paths.Replace("=" + value)[1:]
		}
		env, rewrite = append(env, variable.Name+"="+value), append(rewrite, "$("+variable.Name+")", value)
	}
	return env, strings.NewReplacer(rewrite...), extra, nil
}

func valueOf(ctx context.Context, s *sandbox, variable corev1.EnvVar) (string, error) {
	switch from := variable.ValueFrom; {
	case from == nil:
		return variable.Value, nil
	case from.FieldRef != nil:
		return map[string]string{"status.podIP": s.ip, "metadata.name": s.pod.Name}[from.FieldRef.FieldPath], nil
	default:
		secret, err := plane.core.Secrets(s.pod.Namespace).Get(ctx, from.SecretKeyRef.Name, metav1.GetOptions{})
		if err != nil {
			return "", err
		}
		if value, found := secret.Data[from.SecretKeyRef.Key]; found {
			return string(value), nil
		}
		return "", apierrors.NewNotFound(corev1.Resource("secrets"), from.SecretKeyRef.Key)
	}
}

// mount returns where a volume is. That of a claim lasts as long as the claim.
func (k *kubelet) mount(ctx context.Context, s *sandbox, volume corev1.Volume) (string, error) {
	path := filepath.Join(k.dir, string(s.pod.UID)+"-"+volume.Name)
	switch {
	case volume.PersistentVolumeClaim != nil:
		claim, err := plane.core.PersistentVolumeClaims(s.pod.Namespace).Get(ctx, volume.PersistentVolumeClaim.ClaimName, metav1.GetOptions{})
		if err != nil {
			return "", err
		} else if claim.DeletionTimestamp != nil {
			return "", errors.New("its claim is being deleted")
		}
		return k.volumeOf(claim), os.MkdirAll(k.volumeOf(claim), 0o700)
	case volume.Secret != nil:
		secret, err := plane.core.Secrets(s.pod.Namespace).Get(ctx, volume.Secret.SecretName, metav1.GetOptions{})
		if err != nil {
			return "", err
		}
		for _, item := range volume.Secret.Items {
			if secret.Data[item.Key] == nil {
				return "", apierrors.NewNotFound(corev1.Resource("secrets"), item.Key)
			}
		}
		err = os.MkdirAll(path, 0o700)
		for name, data := range secret.Data {
			err = errors.Join(err, durable.WriteFile(filepath.Join(path, name), data))
		}
		return path, err
	case volume.Projected != nil:
		token, err := plane.core.ServiceAccounts(s.pod.Namespace).CreateToken(ctx, s.pod.Spec.ServiceAccountName, &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
		if err != nil {
			return "", err
		}
		return path, plane.writeKubeconfig(path, k.apiRoute.address, token.Status.Token)
	}
	return "", fmt.Errorf("the volume %s is of an unknown kind", volume.Name)
}

func (w *world) volumeOf(claim *corev1.PersistentVolumeClaim) string {
	return filepath.Join(w.dir, string(claim.UID))
}

var startedAs = regexp.MustCompile(`started:? id=(\S+)`)

// idIn returns the ID that a server has logged, so that the tests do not tell servers apart as the webhook does.
func idIn(log string) raft.ServerID {
	if m := startedAs.FindStringSubmatch(log); m != nil {
		return raft.ServerID(m[1])
	}
	return ""
}
