# The second round: the servers send encrypted traffic, and still accept plain. Clients need HTTPS and the token.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../deploy]
patches:
  - target: {kind: StatefulSet, name: kv}
    patch: '[{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--insecure"}]'
