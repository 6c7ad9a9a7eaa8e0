{{- define "lastcall.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: NoneOnDryRun
timeoutSeconds: 3
clientConfig:
  service:
    name: {{ include "lastcall.fullname" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
    port: {{ int .root.Values.service.port }}
    path: {{ .path }}
  {{- with .root.Values.certificates.caBundle }}
  caBundle: {{ b64enc . }}
  {{- end }}
{{- end }}

{{- $name := include "lastcall.fullname" . -}}
{{- $v := .Values -}}
{{- $critical := append $v.criticalNamespaces .Release.Namespace | uniq -}}
{{- $hasMatchConditions := semverCompare ">=1.28.0-0" .Capabilities.KubeVersion.Version -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
  annotations:
    # Without this, AKS rewrites the namespace selectors.
    admissions.enforcer/disabled: "true"
    {{- if eq $v.certificates.mode "certManager" }}
    cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/{{ $name }}
    {{- end }}
webhooks:
  {{- /* All exist in every mode, so that turning strict on adds no webhook that lacks its CA bundle. */}}
  {{- range $isCritical := list false true }}
  {{- /* Bindings go apart from new pods, because even a match condition that is true at once slows each bind. */}}
  {{- range $isPod := list false true }}
  - name: {{ if $isCritical }}critical-{{ end }}{{ if $isPod }}pod-{{ end }}placement.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" $ "path" "/admit/placement") | nindent 4 }}
    failurePolicy: {{ ternary "Fail" "Ignore" (and $v.strict (not $isCritical)) }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: {{ ternary "[pods]" "[pods/binding, bindings]" $isPod }}
        scope: Namespaced
    namespaceSelector:
      matchExpressions:
        - key: lastcall.internal/ignore
          operator: DoesNotExist
        - key: kubernetes.io/metadata.name
          operator: {{ ternary "In" "NotIn" $isCritical }}
          values: {{ toJson $critical }}
        {{- with $v.exemptNamespaces }}
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: {{ toJson . }}
        {{- end }}
    {{- if and $isPod $hasMatchConditions }}
    matchConditions:
      - name: names-a-node
        expression: has(object.spec.nodeName) && object.spec.nodeName != ''
    {{- end }}
  {{- end }}
  {{- end }}
  {{- if $v.taintGate.enabled }}
  - name: taint.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/admit/node") | nindent 4 }}
    {{- /* Without matchConditions, Fail would stop every node update while lastcall is down. */}}
    failurePolicy: {{ ternary "Fail" "Ignore" (and $hasMatchConditions (eq $v.mode "enforce") (eq (include "lastcall.taintGateStrict" .) "true")) }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes]
        scope: Cluster
    {{- if $hasMatchConditions }}
    matchConditions:
      - name: adds-a-scale-down-taint
        expression: >-
          has(object.spec.taints) && object.spec.taints.exists(added,
          added.key in {{ concat $v.taints.terminating $v.taints.draining | toJson }} &&
          added.effect != 'PreferNoSchedule' &&
          !(has(oldObject.spec.taints) && oldObject.spec.taints.exists(old,
          old.key == added.key && old.effect != 'PreferNoSchedule')))
      {{- with $v.taints.involuntary }}
      - name: has-no-involuntary-taint
        expression: >-
          !has(object.spec.taints) || !object.spec.taints.exists(taint,
          taint.key in {{ toJson . }} && taint.effect != 'PreferNoSchedule')
      {{- end }}
      - name: is-not-being-deleted
        expression: "!has(oldObject.metadata.deletionTimestamp)"
      - name: is-not-ungated
        expression: >-
          !has(object.metadata.annotations) ||
          !('lastcall.internal/ungated' in object.metadata.annotations) ||
          object.metadata.annotations['lastcall.internal/ungated'] != 'true'
    {{- end }}
  {{- end }}
  {{- if eq (include "lastcall.deletionGate" .) "true" }}
  - name: deletion.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/admit/nodeclaim") | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - apiGroups: [karpenter.sh]
        apiVersions: ["*"]
        operations: [DELETE]
        resources: [nodeclaims]
        scope: Cluster
  {{- end }}
