{{- if .Values.tests.enabled }}
{{- $name := include "lastcall.fullname" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-doctor
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-doctor
  labels: {{- include "lastcall.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}-auditor
subjects:
  - kind: ServiceAccount
    name: {{ $name }}-doctor
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}-doctor
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    {{- /* An older Helm would delete the pod before `helm test --logs` has read its log. */}}
    helm.sh/hook-delete-policy: before-hook-creation{{ if semverCompare ">=4.1.0-0" .Capabilities.HelmVersion.Version }},hook-succeeded{{ end }}
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}-doctor
  {{- include "lastcall.podSettings" . | nindent 2 }}
  containers:
    - name: doctor
      {{- include "lastcall.containerSettings" . | nindent 6 }}
      command: [/kubectl-lastcall]
      # It waits for as long as new replicas need to warm up.
      args:
        - doctor
        - --namespace={{ .Release.Namespace }}
        - --wait={{ add (div (include "lastcall.millis" .Values.commitBound) 500) 10 }}s
{{- end }}
