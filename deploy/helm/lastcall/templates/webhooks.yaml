{{- $v := .Values -}}
{{- if not $v.cordonGate -}}
{{- fail "the chart's newer values are missing: upgrade with --reset-then-reuse-values in place of --reuse-values" -}}
{{- end -}}
{{- $enforces := eq $v.mode "enforce" -}}
{{- $critical := append $v.criticalNamespaces .Release.Namespace | uniq -}}
{{- $hasMatchConditions := semverCompare ">=1.28.0-0" .Capabilities.KubeVersion.Version -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "lastcall.webhookMetadata" (dict "root" . "name" (include "lastcall.fullname" .)) }}
webhooks:
  {{- /* All exist in every mode, so that turning strict on adds no webhook that lacks its CA bundle. */}}
  {{- range $isCritical := list false true }}
  {{- /* Bindings go apart from new pods, because even a match condition that is true at once slows each bind. */}}
  {{- range $isPod := list false true }}
  - name: {{ if $isCritical }}critical-{{ end }}{{ if $isPod }}pod-{{ end }}placement.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" $ "path" "/admit/placement") | nindent 4 }}
    failurePolicy: {{ ternary "Fail" "Ignore" (and $v.strict $enforces (not $isCritical)) }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: {{ ternary "[pods]" "[pods/binding, bindings]" $isPod }}
        scope: Namespaced
    {{- include "lastcall.guardedNamespaces" $ | nindent 4 }}
        - key: kubernetes.io/metadata.name
          operator: {{ ternary "In" "NotIn" $isCritical }}
          values: {{ toJson $critical }}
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
    failurePolicy: {{ ternary "Fail" "Ignore" (and $hasMatchConditions $enforces (eq (include "lastcall.taintGateStrict" .) "true")) }}
    {{- include "lastcall.nodeUpdates" . | nindent 4 }}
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
        expression: >- {{- include "lastcall.isNotUngated" . | nindent 10 }}
    {{- end }}
  {{- end }}
  {{- if $v.cordonGate.enabled }}
  - name: cordon.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/admit/cordon" "seconds" 10) | nindent 4 }}
    {{- /* Also when strict, because `kubectl drain` drains even if its cordon fails. */}}
    failurePolicy: Ignore
    {{- include "lastcall.nodeUpdates" . | nindent 4 }}
    {{- if $hasMatchConditions }}
    matchConditions:
      - name: cordons
        expression: has(object.spec.unschedulable) && !has(oldObject.spec.unschedulable)
    {{- end }}
  {{- end }}
  {{- if $v.deletionGate.enabled }}
  {{- $failsClosed := and $hasMatchConditions $enforces (not (trim $v.enforceOn)) }}
  - name: deletion.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/admit/nodeclaim") | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - apiGroups: [karpenter.sh]
        apiVersions: ["*"]
        operations: [DELETE]
        resources: [nodeclaims]
        scope: Cluster
      - apiGroups: [karpenter.sh]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodeclaims/status]
        scope: Cluster
    {{- if $hasMatchConditions }}
    matchConditions:
      - name: is-a-deletion-or-the-last-write
        expression: >-
          request.operation == 'DELETE' ||
          {{- include "lastcall.isLastWrite" . | nindent 10 }}
          {{- if $failsClosed }} && !{{ include "lastcall.isWithinLimit" . | indent 10 | trim }}{{ end }}
    {{- end }}
  {{- if $failsClosed }}
  - name: bounded-deletion.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/admit/nodeclaim") | nindent 4 }}
    failurePolicy: Fail
    rules:
      - apiGroups: [karpenter.sh]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodeclaims/status]
        scope: Cluster
    matchConditions:
      - name: is-the-last-write-within-the-limit
        expression: >-
          {{- include "lastcall.isLastWrite" . | nindent 10 }} &&
          {{- include "lastcall.isWithinLimit" . | nindent 10 }}
  {{- end }}
  {{- /* For Karpenter before 1.10, which calls the cloud before that write. */}}
  - name: early-deletion.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/admit/termination") | nindent 4 }}
    failurePolicy: Ignore
    {{- include "lastcall.nodeUpdates" . | nindent 4 }}
    {{- if $hasMatchConditions }}
    {{- $label := "'node.kubernetes.io/exclude-from-external-load-balancers'" }}
    matchConditions:
      - name: begins-a-termination
        expression: >-
          has(oldObject.metadata.deletionTimestamp) && has(oldObject.spec.taints) &&
          has(object.metadata.labels) && {{ $label }} in object.metadata.labels &&
          !(has(oldObject.metadata.labels) && {{ $label }} in oldObject.metadata.labels)
    {{- end }}
  {{- end }}
  {{- if or $v.letFinish.enabled (include "lastcall.replacesFirst" .) $v.deletionGate.enabled $v.cordonGate.enabled }}
  {{- range $isCritical := list false true }}
  - name: {{ if $isCritical }}critical-{{ end }}eviction.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" $ "path" "/admit/eviction") | nindent 4 }}
    failurePolicy: {{ ternary "Fail" "Ignore" (and $v.letFinish.enabled $enforces (not $v.letFinish.failOpen) (not $isCritical)) }}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/eviction]
        scope: Namespaced
    {{- include "lastcall.guardedNamespaces" $ | nindent 4 }}
        - key: kubernetes.io/metadata.name
          operator: {{ ternary "In" "NotIn" $isCritical }}
          values: {{ toJson $critical }}
  {{- end }}
  {{- end }}
