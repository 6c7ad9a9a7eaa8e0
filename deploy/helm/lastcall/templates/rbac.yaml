{{- define "lastcall.clusterRules" -}}
{{- $replaces := include "lastcall.replacesFirst" . -}}
{{- $enforces := eq .Values.mode "enforce" -}}
- apiGroups: [""]
  resources: [nodes]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create, patch]
- apiGroups: [lastcall.internal]
  resources: [nodeclearances]
  verbs: [get, list, watch, create, delete]
- apiGroups: [lastcall.internal]
  resources: [nodeclearances/status]
  verbs: [patch]
- apiGroups: [lastcall.internal]
  resources: [scaledownrecords]
  verbs: [list, create, patch, delete]
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
- apiGroups: [authorization.k8s.io]
  resources: [subjectaccessreviews]
  verbs: [create]
{{- if .Values.deletionGate.enabled }}
- apiGroups: [karpenter.sh]
  resources: [nodeclaims]
  verbs: [get, list, watch{{ if $enforces }}, patch{{ end }}]
- apiGroups: [karpenter.sh]
  resources: [nodepools]
  verbs: [get]
{{- end }}
{{- if and $enforces (or .Values.deletionGate.enabled $replaces) }}
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
{{- end }}
{{- if or .Values.steering.enabled .Values.cordonGate.enabled }}
- apiGroups: [""]
  resources: [persistentvolumeclaims, persistentvolumes]
  verbs: [get]
{{- end }}
{{- if .Values.letFinish.enabled }}
{{ include "lastcall.supervisorRules" . }}
{{- end }}
{{- if $replaces }}
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list]
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
{{- end }}
{{- if and $enforces (or .Values.letFinish.enabled $replaces) }}
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
{{- end }}
{{- if eq (include "lastcall.injectsCaBundle" .) "true" }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [{{ include "lastcall.fullname" . }}]
  verbs: [get, list, watch, update]
{{- if .Values.steering.enabled }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [{{ include "lastcall.steeringName" . }}]
  verbs: [get, list, watch, update]
{{- end }}
{{- end }}
{{- end }}

{{- define "lastcall.namespaceRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "lastcall.secretName" . | quote }}]
{{- if eq .Values.certificates.mode "selfManaged" }}
  verbs: [get, list, watch, update]
# RBAC cannot limit create to one name.
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
{{- else }}
  verbs: [get, list, watch]
{{- end }}
{{- end }}

{{/* Events about nodes are in the namespace `default`. */}}
{{- define "lastcall.nodeEventRules" -}}
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch]
{{- end }}

{{- $name := include "lastcall.fullname" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{ include "lastcall.grant" (dict "root" . "account" $name "name" $name "rules" (include "lastcall.clusterRules" .)) }}
{{ include "lastcall.grant" (dict "root" . "account" $name "name" $name "namespace" .Release.Namespace "rules" (include "lastcall.namespaceRules" .)) }}
{{ include "lastcall.grant" (dict "root" . "account" $name "name" (printf "%s-canary" $name) "namespace" .Values.canaryNamespace "rules" (include "lastcall.canaryRules" .)) }}
{{- if .Values.deletionGate.enabled }}
{{ include "lastcall.grant" (dict "root" . "account" $name "name" (printf "%s-node-events" $name) "namespace" "default" "rules" (include "lastcall.nodeEventRules" .)) }}
{{- end }}
