// Package webhook is a validating admission webhook that keeps Kubernetes from taking a raft cluster's
// quorum. It guards the evictions and deletions of one StatefulSet's pods, for any server that has the
// operator API.
//
// docs/kubernetes.md has its rules, and how to deploy it.
package webhook

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/hashicorp/go-hclog"
	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/autopilot/autopilot/kubernetes/internal/set"
	"github.com/autopilot/autopilot/operator"
)

// overrideAnnotation is the annotation that, with the value "true", lets a pod go unguarded. On the StatefulSet
// it does so for every pod.
const overrideAnnotation = "autopilot.raft/unguarded"

// Options say what a Handler guards. All but the Logger are required.
type Options struct {
	// API is how to reach Kubernetes, as from rest.InClusterConfig.
	API *rest.Config
	// Namespace and StatefulSet name the cluster. A ConfigMap named like the StatefulSet, with
	// "-retired" at its end, must be there too: the Handler notes in it whom it has retired.
	Namespace, StatefulSet string
	// Client returns the operator API of the server in a pod, which has an IP. Its token must allow changes.
	Client func(*corev1.Pod) operator.Client
	Logger hclog.Logger
}

// Handler answers the AdmissionReviews for CREATE of pods/eviction and DELETE of pods. Several may
// guard one cluster, as all that they remember is in the cluster's Config and the ConfigMap.
type Handler struct {
	api    *set.Client
	client func(*corev1.Pod) operator.Client
	log    hclog.Logger
	woken  chan struct{}
}

// NewHandler returns a Handler, which must be served over TLS. Call its Run too. Let only the API server call it,
// by a client certificate or a secret path: any caller can keep a server reserved.
func NewHandler(o Options) (*Handler, error) {
	if o.Client == nil {
		return nil, errors.New("webhook: Client is required")
	}
	api, err := set.NewClient(o.API, o.Namespace, o.StatefulSet)
	if err != nil {
		return nil, fmt.Errorf("webhook: %w", err)
	}
	client := func(pod *corev1.Pod) operator.Client {
		c := o.Client(pod)
		c.Caller = cmp.Or(c.Caller, "the Kubernetes webhook")
		return c
	}
	return &Handler{api: api, client: client, log: cmp.Or(o.Logger, hclog.NewNullLogger()), woken: make(chan struct{}, 1)}, nil
}

const (
	// maxReview has room for a pod, which etcd limits to 1.5 MiB, as JSON.
	maxReview = 6 << 20
	// reviewTimeout must be below the webhook's timeoutSeconds, or a refusal loses its reason.
	reviewTimeout = 12 * time.Second
)

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var review admissionv1.AdmissionReview
	switch err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxReview)).Decode(&review); {
	case r.Method != http.MethodPost:
		w.Header().Set("Allow", http.MethodPost)
		http.Error(w, "POST an AdmissionReview", http.StatusMethodNotAllowed)
		return
	case errors.As(err, new(*http.MaxBytesError)):
		http.Error(w, "the AdmissionReview is larger than 6 MiB", http.StatusRequestEntityTooLarge)
		return
	case err != nil:
		http.Error(w, "the body is no AdmissionReview: "+err.Error(), http.StatusBadRequest)
		return
	case review.Request == nil:
		http.Error(w, "the AdmissionReview has no request", http.StatusBadRequest)
		return
	}

	ctx, cancel := context.WithTimeout(r.Context(), reviewTimeout)
	defer cancel()
	response := &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: true}
	if err := h.review(ctx, review.Request); err != nil {
		// Only at 429 do kubectl drain and the autoscalers ask again.
		response.Allowed, response.Result = false, &metav1.Status{
			Status: metav1.StatusFailure, Code: http.StatusTooManyRequests, Reason: metav1.StatusReasonTooManyRequests, Message: err.Error(),
		}
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response}) // the API server has gone
}

// review returns why a request is refused, if it is.
func (h *Handler) review(ctx context.Context, r *admissionv1.AdmissionRequest) error {
	if r.Namespace != h.api.Namespace || r.Resource.Group != "" || r.Resource.Resource != "pods" {
		return nil
	}
	name, options, err := podToStop(r)
	if _, ours := h.api.Ordinal(name); err != nil || !ours {
		return err
	}
	// That of kubectl drain --dry-run=server shows only in the options.
	dryRun := r.DryRun != nil && *r.DryRun || len(options.DryRun) > 0
	log := h.log.With("pod", name, "user", r.UserInfo.Username, "dry_run", dryRun)
	reason, err := h.decide(ctx, name, options.Preconditions, dryRun)
	switch {
	case err == nil:
	case h.namespaceIsDeleted(ctx):
		reason = "its namespace is being deleted"
	default:
		log.Info("refused", "reason", err)
		return fmt.Errorf("%s must stay: %w", name, err)
	}
	log.Info("allowed", "reason", reason)
	return nil
}

// podToStop returns the pod that a request would stop, if it stops one.
func podToStop(r *admissionv1.AdmissionRequest) (pod string, options metav1.DeleteOptions, err error) {
	switch {
	case r.Operation == admissionv1.Create && r.SubResource == "eviction":
		eviction := policyv1.Eviction{DeleteOptions: &options}
		if err := json.Unmarshal(r.Object.Raw, &eviction); err != nil {
			return "", options, fmt.Errorf("reading the Eviction: %w", err)
		}
		return r.Name, options, nil
	case r.Operation == admissionv1.Delete && r.SubResource == "":
		var old metav1.PartialObjectMetadata // the request has no name when a collection is deleted
		if err = json.Unmarshal(r.OldObject.Raw, &old); err == nil && len(r.Options.Raw) > 0 {
			err = json.Unmarshal(r.Options.Raw, &options)
		}
		if err != nil {
			return "", options, fmt.Errorf("reading the pod: %w", err)
		}
		return old.Name, options, nil
	}
	return "", options, nil
}

// namespaceIsDeleted is asked at any refusal, as such a namespace may have lost the Role that lets us read it.
func (h *Handler) namespaceIsDeleted(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	ns, err := h.api.Core.Namespaces().Get(ctx, h.api.Namespace, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		h.log.Warn("cannot tell whether the namespace is being deleted", "error", err)
	}
	return err == nil && ns.DeletionTimestamp != nil
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
