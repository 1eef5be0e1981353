#!/usr/bin/env bash
# Run this after `kubectl apply -k`. It makes the secrets and certificates of kv and of the webhook, and tells
# the API server how to call the webhook. It keeps whatever exists, so it can be run again.
# Its arguments go to kubectl, as in --context=staging.
set -euo pipefail
kv=raft-kv webhook=raft-kv-webhook
kubectl=(kubectl "$@")
files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT

# field NAMESPACE SECRET KEY prints a value in base64, or nothing if it is not there.
field() { "${kubectl[@]}" -n "$1" get secret "$2" --ignore-not-found -o "jsonpath={.data.${3//./\\.}}"; }

# kept NAMESPACE KEY COMMAND... prints a value of the Secret kv or, if there is none yet, COMMAND's output, in base64.
kept() {
  local value
  value=$(field "$1" kv "$2") || return
  [ -n "$value" ] || value=$("${@:3}" | tr -d '\n' | openssl base64 -A) || return
  echo "$value"
}

# authority NAMESPACE NAME makes the Secret NAME-tls for the Service NAME, and prints what to trust, in base64.
authority() {
  local cert ca
  cert=$(field "$1" "$2-tls" tls.crt) || return
  if [ -z "$cert" ]; then
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 3650 -subj "/CN=$2" \
      -addext "subjectAltName=DNS:$2.$1.svc,DNS:$2.$1,DNS:$2" -keyout "$files/tls.key" -out "$files/tls.crt" || return
    "${kubectl[@]}" -n "$1" create secret tls "$2-tls" --cert="$files/tls.crt" --key="$files/tls.key" >&2 || return
    cert=$(openssl base64 -A <"$files/tls.crt")
  fi
  ca=$(field "$1" "$2-tls" ca.crt) || return
  echo "${ca:-$cert}"
}

# store NAMESPACE DATA writes the Secret kv. Its values pass through no command line, which ps would show.
store() {
  "${kubectl[@]}" -n "$1" apply --server-side --force-conflicts -f - <<EOF
apiVersion: v1
kind: Secret
metadata: {name: kv}
data: {$2}
EOF
}

token=$(kept $kv token openssl rand -hex 32)
gossip_key=$(kept $kv gossip-key openssl rand -base64 32)
secret=$(kept $kv secret openssl rand -base64 32)
webhook_secret=$(kept $webhook webhook-secret openssl rand -hex 32)
kv_ca=$(authority $kv kv)
webhook_ca=$(authority $webhook webhook)
store $kv "token: '$token', gossip-key: '$gossip_key', secret: '$secret', ca.crt: '$kv_ca'"
store $webhook "token: '$token', webhook-secret: '$webhook_secret', ca.crt: '$kv_ca'"

call="{caBundle: $webhook_ca, service: {path: /validate/$(openssl base64 -d -A <<<"$webhook_secret")}}"
cat >"$files/patch" <<EOF
webhooks:
  - {name: evictions.autopilot.raft, clientConfig: $call}
  - {name: deletions.autopilot.raft, clientConfig: $call}
EOF
"${kubectl[@]}" patch validatingwebhookconfiguration $webhook --patch-file "$files/patch"
