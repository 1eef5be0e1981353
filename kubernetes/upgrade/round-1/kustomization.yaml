# The first of three rounds from a deployment without a secret. The servers accept encrypted traffic and send none, and
# clients may use either port, with the token or without.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../round-2]
patches:
  - target: {kind: StatefulSet, name: kv}
    patch: '[{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--send-plain"}]'
  - target: {kind: Service, name: kv}
    patch: '[{"op": "add", "path": "/spec/ports/-", "value": {"name": "http", "port": 8500}}]'
  # The pods that are yet to be replaced have no HTTPS.
  - target: {kind: Deployment, name: webhook}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--url=http://{ip}:8500"}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --insecure}
  - target: {kind: NetworkPolicy}
    patch: '{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: any}, $patch: delete}'
