{{- define "lastcall.fullname" -}}
{{- .Values.fullnameOverride | default (ternary .Release.Name (printf "%s-lastcall" .Release.Name) (contains "lastcall" .Release.Name)) -}}
{{- end }}

{{/* Mutating configurations run in order of name, and steering has to see what the others have added. */}}
{{- define "lastcall.steeringName" -}}
zzz-{{ include "lastcall.fullname" . }}
{{- end }}

{{- define "lastcall.selectorLabels" -}}
app.kubernetes.io/name: lastcall
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "lastcall.labels" -}}
{{ include "lastcall.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- with .Values.extraLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "lastcall.image" -}}
{{- $image := .Values.image -}}
{{- $repository := $image.repository -}}
{{- with (.Values.global | default dict).imageRegistry -}}
{{- $repository = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^([^/]*[.:][^/]*|localhost)/" $repository "") -}}
{{- end -}}
{{- if $image.digest -}}
{{ $repository }}@{{ $image.digest }}
{{- else -}}
{{ $repository }}:{{ $image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}

{{- define "lastcall.secretName" -}}
{{- .Values.certificates.existingSecret | default (printf "%s-tls" (include "lastcall.fullname" .)) -}}
{{- end }}

{{/* "true" if lastcall itself writes the CA bundle to the webhook configurations. */}}
{{- define "lastcall.injectsCaBundle" -}}
{{- and (ne .Values.certificates.mode "certManager") (empty .Values.certificates.caBundle) -}}
{{- end }}

{{- define "lastcall.taintGateStrict" -}}
{{- ternary .Values.taintGate.strict .Values.strict (kindIs "bool" .Values.taintGate.strict) -}}
{{- end }}

{{/* "true" if it is on. A release that was upgraded with --reuse-values lacks these values. */}}
{{- define "lastcall.replacesFirst" -}}
{{- ternary "true" "" (dig "replaceFirst" "enabled" false .Values.AsMap) -}}
{{- end }}

{{/* A feature's namespaceSelector, as kubectl takes a selector. Takes root and feature. */}}
{{- define "lastcall.namespaces" -}}
{{- $feature := .feature -}}
{{- $selector := (get .root.Values $feature).namespaceSelector | default dict -}}
{{- $terms := list -}}
{{- range $key, $value := $selector.matchLabels -}}
{{- $terms = append $terms (printf "%s=%s" $key $value) -}}
{{- end -}}
{{- range $selector.matchExpressions -}}
{{- if ne (has .operator (list "In" "NotIn")) (not (empty .values)) -}}
{{- fail (printf "%s.namespaceSelector: the expression for %s needs values with In and NotIn, and none otherwise" $feature .key) -}}
{{- else if .values -}}
{{- $terms = append $terms (printf "%s %s (%s)" .key (lower .operator) (join "," .values)) -}}
{{- else -}}
{{- $terms = append $terms (print (ternary "" "!" (eq .operator "Exists")) .key) -}}
{{- end -}}
{{- end -}}
{{- join "," $terms -}}
{{- end }}

{{/* A duration such as 1m30s, in milliseconds. */}}
{{- define "lastcall.millis" -}}
{{- $units := dict "ms" 1 "s" 1000 "m" 60000 "h" 3600000 "d" 86400000 -}}
{{- $total := 0 -}}
{{- range regexFindAll "[0-9]+(ms|s|m|h|d)" (toString .) -1 -}}
{{- $total = add $total (mul (atoi (regexFind "[0-9]+" .)) (get $units (regexFind "[a-z]+" .))) -}}
{{- end -}}
{{- $total -}}
{{- end }}

{{/* What the replicas and the test pod share: where they run, at the restricted Pod Security level. */}}
{{- define "lastcall.podSettings" -}}
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{- toYaml . | nindent 2 }}
{{- end }}
{{- /* Kubernetes would wait 300 s before it replaces a replica on a lost node. */}}
{{- $tolerations := .Values.tolerations | default list }}
{{- range $key := list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- $isSet := false }}
{{- range $.Values.tolerations }}
{{- $isSet = or $isSet (and (has (.key | default "") (list "" $key)) (has (.effect | default "") (list "" "NoExecute"))) }}
{{- end }}
{{- if not $isSet }}
{{- $tolerations = append $tolerations (dict "key" $key "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 20) }}
{{- end }}
{{- end }}
tolerations: {{- toYaml $tolerations | nindent 2 }}
{{- end }}

{{- define "lastcall.containerSettings" -}}
image: {{ include "lastcall.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- with .Values.resources }}
resources: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
