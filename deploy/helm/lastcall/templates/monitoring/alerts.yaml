{{- if .Values.monitoring.alerts.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lastcall.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.monitoringLabels" (list . .Values.monitoring.alerts.labels) | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
