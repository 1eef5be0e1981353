# What the servers of a StatefulSet named kv need for the package pods.
apiVersion: v1
kind: ServiceAccount
metadata: {name: kv, namespace: raft-kv}
---
# For ConfigMapStore. Give it no data, which `kubectl apply` would then own.
apiVersion: v1
kind: ConfigMap
metadata: {name: kv-config, namespace: raft-kv}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: kv, namespace: raft-kv}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [statefulsets], resourceNames: [kv], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [kv-config], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: kv, namespace: raft-kv}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kv}
subjects: [{kind: ServiceAccount, name: kv, namespace: raft-kv}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: raft-kv-zones}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: raft-kv-zones}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: raft-kv-zones}
subjects: [{kind: ServiceAccount, name: kv, namespace: raft-kv}]
