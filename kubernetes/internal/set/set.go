// Package set reads a StatefulSet and its pods. Every read goes to the API server: a cache that is
// out of date would pass for the truth.
package set

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	apps "k8s.io/client-go/kubernetes/typed/apps/v1"
	core "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
)

// A Client reads one StatefulSet.
type Client struct {
	Namespace, Name string
	Core            *core.CoreV1Client
	apps            *apps.AppsV1Client
}

// NewClient asks nothing of the API server yet.
func NewClient(api *rest.Config, namespace, name string) (*Client, error) {
	if api == nil || namespace == "" || name == "" {
		return nil, errors.New("the API server's config, a namespace and a name are required")
	}
	api = rest.CopyConfig(api)
	if api.QPS == 0 {
		api.QPS, api.Burst = 50, 100 // at client-go's 5 a second, an answer would wait for its own client
	}
	c := &Client{Namespace: namespace, Name: name}
	var err error
	c.Core, err = core.NewForConfig(api)
	if err != nil {
		return nil, err
	}
	c.apps, err = apps.NewForConfig(api)
	return c, err
}

// A Set is a StatefulSet and its pods at one moment.
type Set struct {
	*appsv1.StatefulSet
	Pods []*corev1.Pod

	selector, podsVersion string
}

// Read returns the Set as it is now.
func (c *Client) Read(ctx context.Context) (Set, error) {
	sts, err := c.apps.StatefulSets(c.Namespace).Get(ctx, c.Name, metav1.GetOptions{})
	if err != nil {
		return Set{}, fmt.Errorf("reading the StatefulSet: %w", err)
	}
	s := Set{StatefulSet: sts, selector: metav1.FormatLabelSelector(sts.Spec.Selector)}
	list, err := c.Core.Pods(c.Namespace).List(ctx, metav1.ListOptions{LabelSelector: s.selector})
	if err != nil {
		return Set{}, fmt.Errorf("listing the pods: %w", err)
	}
	s.podsVersion = list.ResourceVersion
	for i := range list.Items {
		// By name, so that the pods stay while their StatefulSet is replaced with --cascade=orphan.
		if _, named := c.Ordinal(list.Items[i].Name); named {
			s.Pods = append(s.Pods, &list.Items[i])
		}
	}
	return s, nil
}

// AwaitChange returns once a pod has changed since s was read, or wake receives, or ctx ends. A watch
// can die unnoticed, so it also returns after half a minute.
func (c *Client) AwaitChange(ctx context.Context, s Set, wake <-chan struct{}) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	w, err := c.Core.Pods(c.Namespace).Watch(ctx, metav1.ListOptions{LabelSelector: s.selector, ResourceVersion: s.podsVersion})
	if err != nil {
		return fmt.Errorf("watching the pods: %w", err)
	}
	defer w.Stop()
	select {
	case <-w.ResultChan():
	case <-wake:
	case <-ctx.Done():
	}
	return nil
}

// Ordinal returns the number in a pod's name, if the name is one that the StatefulSet gives.
func (c *Client) Ordinal(pod string) (int, bool) {
	digits, ours := strings.CutPrefix(pod, c.Name+"-")
	n, err := strconv.Atoi(digits)
	return n, ours && err == nil && n >= 0 && strconv.Itoa(n) == digits
}

// Wanted returns the names of the pods that the StatefulSet should have.
func (s Set) Wanted() (names []string) {
	first := 0
	if s.Spec.Ordinals != nil {
		first = int(s.Spec.Ordinals.Start)
	}
	for i := range int(*s.Spec.Replicas) {
		names = append(names, fmt.Sprintf("%s-%d", s.Name, first+i))
	}
	return names
}

// Wants reports whether a pod is made again once it has gone.
func (s Set) Wants(pod string) bool { return slices.Contains(s.Wanted(), pod) }

// Pod returns the pod with a name, or nil.
func (s Set) Pod(name string) *corev1.Pod {
	if i := slices.IndexFunc(s.Pods, func(p *corev1.Pod) bool { return p.Name == name }); i >= 0 {
		return s.Pods[i]
	}
	return nil
}

// HasIP reports whether a pod has an IP of its own. One that has ended still shows an IP, which
// another pod may have by now.
func HasIP(p *corev1.Pod) bool {
	return p.Status.PodIP != "" && p.Status.Phase != corev1.PodSucceeded && p.Status.Phase != corev1.PodFailed
}

// Running leaves out readiness, as a server is seldom ready before it is a member.
func Running(p *corev1.Pod) bool {
	return p.Status.Phase == corev1.PodRunning && HasIP(p) && p.DeletionTimestamp == nil
}
