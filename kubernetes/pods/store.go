package pods

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	core "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/autopilot/autopilot"
	"github.com/autopilot/autopilot/kubernetes/internal/set"
)

const configKey = "config.json"

// ConfigMapStore returns a ConfigStore that keeps the Config in a ConfigMap, under the key config.json.
// Until that key is there, the Config is first. The ConfigMap must exist: one that has been deleted is
// an error, and no reason to forget a pause or a reservation.
func ConfigMapStore(api *rest.Config, namespace, name string, first autopilot.Config) (autopilot.ConfigStore, error) {
	if err := first.Validate(); err != nil {
		return nil, fmt.Errorf("pods: the first Config: %w", err)
	}
	client, err := set.NewClient(api, namespace, name)
	if err != nil {
		return nil, fmt.Errorf("pods: %w", err)
	}
	text, err := json.Marshal(first)
	return &store{client.Core.ConfigMaps(namespace), name, string(text)}, err
}

type store struct {
	maps        core.ConfigMapInterface
	name, first string
}

// get returns the ConfigMap, and its resourceVersion as the index.
func (s *store) get(ctx context.Context) (*corev1.ConfigMap, uint64, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	m, err := s.maps.Get(ctx, s.name, metav1.GetOptions{})
	if err != nil {
		return nil, 0, fmt.Errorf("reading the ConfigMap %s: %w", s.name, err)
	}
	index, err := strconv.ParseUint(m.ResourceVersion, 10, 64)
	if err != nil {
		return nil, 0, fmt.Errorf("the resourceVersion of the ConfigMap %s: %w", s.name, err)
	}
	return m, index, nil
}

func (s *store) Load(ctx context.Context) (autopilot.Config, uint64, error) {
	m, index, err := s.get(ctx)
	if err != nil {
		return autopilot.Config{}, 0, err
	}
	text, stored := m.Data[configKey]
	if !stored {
		text = s.first
	}
	c := autopilot.DefaultConfig()
	if err := json.Unmarshal([]byte(text), &c); err != nil {
		return autopilot.Config{}, 0, fmt.Errorf("%s in the ConfigMap %s: %w", configKey, s.name, err)
	}
	return c, index, nil
}

func (s *store) CompareAndSet(ctx context.Context, c autopilot.Config, index uint64) (bool, error) {
	m, now, err := s.get(ctx)
	if err != nil || now != index {
		return false, err
	}
	text, err := json.MarshalIndent(c, "", "  ")
	if err != nil {
		return false, err
	}
	if m.Data == nil {
		m.Data = map[string]string{}
	}
	m.Data[configKey] = string(text)
	switch _, err = s.maps.Update(ctx, m, metav1.UpdateOptions{}); {
	case apierrors.IsConflict(err):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("writing the ConfigMap %s: %w", s.name, err)
	}
	return true, nil
}
