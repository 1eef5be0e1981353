// Package kubernetes is the top of a module of its own, so that the library needs no client-go.
// Package webhook keeps Kubernetes from taking a cluster's quorum, and package pods is a Delegate
// for a StatefulSet. docs/kubernetes.md says how to use them.
package kubernetes
