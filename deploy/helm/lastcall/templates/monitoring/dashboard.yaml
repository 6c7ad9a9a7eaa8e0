{{- if .Values.monitoring.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lastcall.fullname" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.monitoringLabels" (list . .Values.monitoring.dashboard.labels) | nindent 4 }}
data:
  lastcall.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
