{{- /* Whether the node that the CEL variable `node` names counts as closed. */ -}}
{{- define "lastcall.isClosed" -}}
((has({{ .node }}.spec.taints) && {{ .node }}.spec.taints.exists(taint, taint.key in {{ toJson .keys }} && taint.effect != 'PreferNoSchedule'))
{{- if .cordoned }} || (has({{ .node }}.spec.unschedulable) && {{ .node }}.spec.unschedulable){{ end }})
{{- end }}

{{- define "lastcall.closedLabel" -}}
(has({{ . }}.metadata.labels) && 'lastcall.internal/closed' in {{ . }}.metadata.labels ? {{ . }}.metadata.labels['lastcall.internal/closed'] : '')
{{- end }}

{{- if eq (include "lastcall.steering" .) "true" }}
{{- $v := .Values }}
{{- $keys := concat $v.taints.terminating $v.taints.draining $v.taints.involuntary (list "lastcall.internal/draining") }}
{{- $cordoned := dig "cordoned" false ($v.steering | default dict) }}
{{- $closed := include "lastcall.isClosed" (dict "node" "object" "keys" $keys "cordoned" $cordoned) }}
{{- $wasClosed := include "lastcall.isClosed" (dict "node" "oldObject" "keys" $keys "cordoned" $cordoned) }}
{{- $label := include "lastcall.closedLabel" "object" }}
{{- $hasMatchConditions := semverCompare ">=1.28.0-0" .Capabilities.KubeVersion.Version }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "lastcall.webhookMetadata" . }}
webhooks:
  - name: node-steering.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/steer/node" "seconds" 1) | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [nodes]
        scope: Cluster
    {{- if $hasMatchConditions }}
    matchConditions:
      - name: its-label-has-to-change
        expression: >-
          {{ $closed }}
          ? ({{ $label }} == '' || request.operation == 'CREATE' || !{{ $wasClosed }} ||
          {{ $label }} != {{ include "lastcall.closedLabel" "oldObject" }})
          : {{ $label }} != ''
    {{- end }}
  - name: pod-steering.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/steer/pod" "seconds" 1) | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
        scope: Namespaced
    {{- include "lastcall.guardedNamespaces" . | nindent 4 }}
    {{- if $hasMatchConditions }}
    matchConditions:
      - name: tolerates-a-closing-taint
        expression: >-
          !has(object.spec.nodeName) && has(object.spec.tolerations) &&
          object.spec.tolerations.exists(toleration, !has(toleration.key) || toleration.key in {{ toJson $keys }})
    {{- end }}
  - name: job-steering.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/steer/job" "seconds" 1) | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - apiGroups: [batch]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [jobs]
        scope: Namespaced
    {{- include "lastcall.guardedNamespaces" . | nindent 4 }}
    {{- if $hasMatchConditions }}
    matchConditions:
      - name: names-a-node
        expression: has(object.spec.template.spec.nodeName)
    {{- end }}
{{- end }}
