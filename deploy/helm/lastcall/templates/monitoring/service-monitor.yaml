{{- if .Values.monitoring.serviceMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "lastcall.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.monitoringLabels" (list . .Values.monitoring.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "lastcall.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
      {{- with .Values.monitoring.serviceMonitor.interval }}
      interval: {{ . }}
      {{- end }}
{{- end }}
