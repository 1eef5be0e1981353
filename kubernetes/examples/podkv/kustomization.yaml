# kv's manifests and the webhook's, with podkv in the pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../deploy, rbac.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: StatefulSet
      metadata: {name: kv, namespace: raft-kv}
      spec:
        template:
          spec:
            serviceAccountName: kv
            automountServiceAccountToken: true
            containers:
              - name: kv
                command: [/podkv]
                args: [--namespace=raft-kv, --statefulset=kv, --pod=$(POD_NAME), --ip=$(POD_IP), --data=/data, --cert=/tls/tls.crt, --key=/tls/tls.key]
                env:
                  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                  - {name: KV_GOSSIP_KEY, $patch: delete}
