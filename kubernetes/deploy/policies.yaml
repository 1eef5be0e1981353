# These have an effect only under a network plugin that enforces them. The secret and the token work without.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kv, namespace: raft-kv}
spec:
  podSelector: {matchLabels: {app: kv}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: kv}}}]
    - ports: [{port: 8501}]
      from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: raft-kv-webhook}}
          podSelector: {matchLabels: {app: webhook}}
        - podSelector: {matchLabels: {kv-client: "true"}}
        - namespaceSelector: {matchLabels: {kv-client: "true"}}
---
# No selector names the API server in every cluster. If you know its addresses, put them in a `from`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: webhook, namespace: raft-kv-webhook}
spec:
  podSelector: {matchLabels: {app: webhook}}
  policyTypes: [Ingress]
  ingress: [{ports: [{port: 8443}]}]
