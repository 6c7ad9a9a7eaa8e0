{{/* The chart's labels with those of one monitoring object. Takes (list $ labels). */}}
{{- define "lastcall.monitoringLabels" -}}
{{- merge (deepCopy (index . 1 | default dict)) (include "lastcall.labels" (index . 0) | fromYaml) | toYaml -}}
{{- end }}
