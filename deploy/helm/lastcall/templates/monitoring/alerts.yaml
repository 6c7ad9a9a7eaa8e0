{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- $alerts := . }}
{{- $file := $.Files.Get "files/alerts.yaml" | fromYaml }}
{{- $known := list }}
{{- range $group := $file.groups }}
{{- $rules := list }}
{{- range .rules }}
{{- $known = append $known .alert }}
{{- if $alerts.runbookUrl }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $alerts.runbookUrl (lower .alert)) }}
{{- end }}
{{- if not (has .alert $alerts.disabled) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $rules }}
{{- end }}
{{- range .disabled }}
{{- if not (has . $known) }}
{{- fail (printf "monitoring.alerts.disabled names %s, which is not one of %s" . (join ", " $known)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lastcall.fullname" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "lastcall.monitoringLabels" (list $ .labels) | nindent 4 }}
spec: {{- toYaml $file | nindent 2 }}
{{- end }}
{{- end }}
