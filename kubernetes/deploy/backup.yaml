# Saves a backup each night, and keeps the last seven. Copy them to somewhere outside the cluster too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: kv-backups, namespace: raft-kv}
spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 10Gi}}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: kv-backup, namespace: raft-kv}
spec:
  schedule: "30 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      template:
        metadata: {labels: {kv-client: "true"}}
        spec:
          restartPolicy: OnFailure
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: backup
              image: autopilot
              command: [/autopilot]
              args: [backup, save, /backups/kv.backup, --keep=7]
              env:
                - {name: AUTOPILOT_ADDR, value: "kv.raft-kv.svc:8501"}
                - {name: AUTOPILOT_CACERT, value: /kv/ca.crt}
                - {name: AUTOPILOT_TOKEN, valueFrom: {secretKeyRef: {name: kv, key: token}}}
              securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: backups, mountPath: /backups}, {name: kv, mountPath: /kv, readOnly: true}]
          volumes:
            - {name: backups, persistentVolumeClaim: {claimName: kv-backups}}
            - {name: kv, secret: {secretName: kv, items: [{key: ca.crt, path: ca.crt}]}}
