apiVersion: v1
kind: Namespace
metadata:
  name: raft-kv
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: v1
kind: Service
metadata: {name: kv-peers, namespace: raft-kv}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # pods must find each other before any is ready
  selector: {app: kv}
  ports: [{name: gossip, port: 8301}]
---
apiVersion: v1
kind: Service
metadata: {name: kv, namespace: raft-kv}
spec:
  selector: {app: kv}
  ports: [{name: https, port: 8501}]
---
# It has no PodDisruptionBudget, which would count Ready pods where the webhook counts votes.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: kv, namespace: raft-kv}
spec:
  serviceName: kv-peers
  replicas: 3
  podManagementPolicy: Parallel # the first pod is not ready until a majority runs
  selector: {matchLabels: {app: kv}}
  template:
    metadata: {labels: {app: kv}}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: kv}}}
      topologySpreadConstraints:
        # With DoNotSchedule, Nodes that have no zone would get no pod.
        - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {app: kv}}}
      containers:
        - name: kv
          image: autopilot
          command: [/kv]
          args:
            - --data=/data/kv
            - --raft=:8300
            - --gossip=:8301
            - --http=:8500 # for the probes, and for kubectl exec
            - --advertise=$(POD_IP)
            - --join=kv-peers:8301
            - --bootstrap-expect=3
            - --https=:8501
            - --cert=/tls/tls.crt
            - --key=/tls/tls.key
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: AUTOPILOT_TOKEN, valueFrom: {secretKeyRef: {name: kv, key: token}}}
            - {name: KV_GOSSIP_KEY, valueFrom: {secretKeyRef: {name: kv, key: gossip-key}}}
            - {name: KV_SECRET, valueFrom: {secretKeyRef: {name: kv, key: secret}}}
          # kv answers only once it has restored its snapshot. This gives it an hour for that.
          startupProbe: {httpGet: {path: /livez, port: 8500}, periodSeconds: 2, failureThreshold: 1800}
          livenessProbe: {httpGet: {path: /livez, port: 8500}}
          readinessProbe: {httpGet: {path: /readyz, port: 8500}, periodSeconds: 2}
          resources: {requests: {cpu: 100m, memory: 128Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}, {name: tls, mountPath: /tls, readOnly: true}]
      volumes: [{name: tls, secret: {secretName: kv-tls}}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
