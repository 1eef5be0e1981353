#!/usr/bin/env bash
# Run this after `kubectl apply -k`. It makes kv's token and gossip key and the webhook's certificate,
# and has the API server trust that. It keeps those that exist, so it can be run again.
# Its arguments go to kubectl, as in --context=staging.
set -euo pipefail
kv=raft-kv webhook=raft-kv-webhook
kubectl=(kubectl "$@")
files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT

# field NAMESPACE SECRET KEY prints a value in base64, or nothing if there is no such Secret.
field() { "${kubectl[@]}" -n "$1" get secret "$2" --ignore-not-found -o "jsonpath={.data.$3}"; }

token=$(field $kv kv token)
if [ -z "$token" ]; then
  openssl rand -hex 32 >"$files/token"
  openssl rand -base64 32 >"$files/gossip-key"
  "${kubectl[@]}" -n $kv create secret generic kv --from-file="$files/token" --from-file="$files/gossip-key"
  token=$(field $kv kv token)
fi
"${kubectl[@]}" -n $webhook apply --server-side -f - <<EOF
apiVersion: v1
kind: Secret
metadata: {name: kv}
data: {token: $token}
EOF

cert=$(field $webhook webhook-tls 'tls\.crt')
if [ -z "$cert" ]; then
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 3650 -subj /CN=webhook \
    -addext "subjectAltName=DNS:webhook.$webhook.svc" -keyout "$files/tls.key" -out "$files/tls.crt"
  "${kubectl[@]}" -n $webhook create secret tls webhook-tls --cert="$files/tls.crt" --key="$files/tls.key"
  cert=$(field $webhook webhook-tls 'tls\.crt')
fi
authority=$(field $webhook webhook-tls 'ca\.crt')
cert=${authority:-$cert}
"${kubectl[@]}" patch validatingwebhookconfiguration $webhook --patch "
webhooks:
  - {name: evictions.autopilot.raft, clientConfig: {caBundle: $cert}}
  - {name: deletions.autopilot.raft, clientConfig: {caBundle: $cert}}"
