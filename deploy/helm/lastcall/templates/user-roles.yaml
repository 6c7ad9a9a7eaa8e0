{{- $name := include "lastcall.fullname" . -}}
{{- range $role := list "caller" "remover" "drainer" }}
---
# A caller asks for verdicts. A remover may also cordon, as `kubectl lastcall remove` does.
# A drainer may also evict, as `remove --drain` does.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ $role }}
  labels: {{- include "lastcall.labels" $ | nindent 4 }}
rules:
  - apiGroups: [lastcall.internal]
    resources: [nodeclearances]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list{{ if ne $role "caller" }}, patch{{ end }}]
  # These two are for --wait, which follows a node's pods by the members' workload rule.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  {{- if eq $role "drainer" }}
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list]
  # These two say whether a budget will allow an eviction once the pod is replaced first.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list]
  {{- include "lastcall.supervisorRules" $ | nindent 2 }}
  {{- end }}
{{- end }}
---
# For the commands that only read: `kubectl lastcall scan`, `why`, `audit` and `doctor`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-auditor
  labels: {{- include "lastcall.labels" . | nindent 4 }}
rules:
  - apiGroups: [lastcall.internal]
    resources: [nodeclearances, scaledownrecords]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events, namespaces, persistentvolumeclaims]
    verbs: [list]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list]
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims, nodepools]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: [get]
  - apiGroups: [""]
    resources: [services]
    resourceNames: [{{ $name }}]
    verbs: [get]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  - apiGroups: [apps]
    resources: [deployments, daemonsets]
    verbs: [list]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [get, list]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [{{ $name }}]
    verbs: [get]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- include "lastcall.supervisorRules" . | nindent 2 }}
  {{- include "lastcall.canaryRules" . | nindent 2 }}
