{{- if and (hasPrefix "system-" .Values.priorityClassName) (ne .Release.Namespace "kube-system") -}}
# GKE admits pods of a system priority class outside kube-system only where a quota names it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "lastcall.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  hard:
    pods: "100"
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [{{ .Values.priorityClassName }}]
{{- end }}
