// Package scenario tests the shipped manifests, the webhook and the Delegate on a real control plane,
// which runs on loopback addresses. The tests play the kubelet, and start a real process for each pod.
package scenario
