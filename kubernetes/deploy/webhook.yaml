# The webhook has a namespace of its own, so that its pods never wait for it.
apiVersion: v1
kind: Namespace
metadata:
  name: raft-kv-webhook
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: webhook, namespace: raft-kv-webhook}
---
# The webhook notes here whom it has retired. Give it no data, which `kubectl apply` would then own.
apiVersion: v1
kind: ConfigMap
metadata: {name: kv-retired, namespace: raft-kv}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: webhook, namespace: raft-kv}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [statefulsets], resourceNames: [kv], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kv-retired], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: webhook, namespace: raft-kv}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: webhook}
subjects: [{kind: ServiceAccount, name: webhook, namespace: raft-kv-webhook}]
---
# No Role, as that is deleted with the namespace just when it is needed.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: raft-kv-webhook}
rules:
  - {apiGroups: [""], resources: [namespaces], resourceNames: [raft-kv], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: raft-kv-webhook}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: raft-kv-webhook}
subjects: [{kind: ServiceAccount, name: webhook, namespace: raft-kv-webhook}]
---
apiVersion: v1
kind: Service
metadata: {name: webhook, namespace: raft-kv-webhook}
spec:
  selector: {app: webhook}
  ports: [{name: https, port: 8443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: webhook, namespace: raft-kv-webhook}
spec:
  replicas: 2
  selector: {matchLabels: {app: webhook}}
  template:
    metadata: {labels: {app: webhook}}
    spec:
      serviceAccountName: webhook
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {app: webhook}}}
        - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {app: webhook}}}
      containers:
        - name: webhook
          image: autopilot
          command: [/autopilot-webhook]
          args:
            - --namespace=raft-kv
            - --statefulset=kv
            - --url=https://{ip}:8501
            - --listen=:8443
            - --cert=/tls/tls.crt
            - --key=/tls/tls.key
          env:
            - {name: AUTOPILOT_TOKEN, valueFrom: {secretKeyRef: {name: kv, key: token}}}
            # The command line reads these too, so `kubectl exec` here can reach every server.
            - {name: AUTOPILOT_CACERT, value: /kv/ca.crt}
            - {name: AUTOPILOT_SERVER_NAME, value: kv.raft-kv.svc}
            - {name: WEBHOOK_SECRET, valueFrom: {secretKeyRef: {name: kv, key: webhook-secret}}}
          # The API server goes on calling a terminating pod for a moment, and kubectl drain gives up if a call fails.
          lifecycle: {preStop: {sleep: {seconds: 10}}}
          readinessProbe: {httpGet: {path: /livez, port: 8443, scheme: HTTPS}, periodSeconds: 2}
          resources: {requests: {cpu: 10m, memory: 32Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: tls, mountPath: /tls, readOnly: true}, {name: kv, mountPath: /kv, readOnly: true}]
      volumes:
        - {name: tls, secret: {secretName: webhook-tls}}
        - {name: kv, secret: {secretName: kv, items: [{key: ca.crt, path: ca.crt}]}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: webhook, namespace: raft-kv-webhook}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {matchLabels: {app: webhook}}
---
# secrets.sh adds each caBundle, and the path, which has the webhook's secret in it. The matchConditions keep from the
# webhook what it would allow in any case, so that this goes on while it is down.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: raft-kv-webhook}
webhooks:
  - name: evictions.autopilot.raft
    # An objectSelector would be matched against the Eviction, which has no labels, and skip them all.
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/eviction]}]
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: raft-kv}}
    matchConditions:
      - {name: ours, expression: "request.name.matches('^kv-[0-9]+$')"}
    clientConfig: {service: {name: webhook, namespace: raft-kv-webhook, port: 8443}}
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Fail
    timeoutSeconds: 15
  - name: deletions.autopilot.raft
    rules: [{apiGroups: [""], apiVersions: [v1], operations: [DELETE], resources: [pods]}]
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: raft-kv}}
    matchConditions:
      - {name: ours, expression: "oldObject.metadata.name.matches('^kv-[0-9]+$')"}
      - {name: not-terminating, expression: "!has(oldObject.metadata.deletionTimestamp)"}
      - {name: not-ended, expression: "!(oldObject.?status.?phase.orValue('') in ['Succeeded', 'Failed'])"}
      - {name: not-overridden, expression: "oldObject.metadata.?annotations[?'autopilot.raft/unguarded'].orValue('') != 'true'"}
      # The controller that clears a failed Node gives up at once, and would leave the pod there for good.
      - name: not-tainted-away
        expression: "!oldObject.?status.?conditions.orValue([]).exists(c, c.?reason.orValue('') == 'DeletionByTaintManager' && c.status == 'True')"
      - {name: namespace-stays, expression: "request.userInfo.username != 'system:serviceaccount:kube-system:namespace-controller'"}
    clientConfig: {service: {name: webhook, namespace: raft-kv-webhook, port: 8443}}
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Fail
    timeoutSeconds: 15
