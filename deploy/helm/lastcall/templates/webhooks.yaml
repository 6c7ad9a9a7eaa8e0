{{- $v := .Values -}}
{{- $critical := append $v.criticalNamespaces .Release.Namespace | uniq -}}
{{- $hasMatchConditions := semverCompare ">=1.28.0-0" .Capabilities.KubeVersion.Version -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "lastcall.webhookMetadata" . }}
webhooks:
  {{- /* All exist in every mode, so that turning strict on adds no webhook that lacks its CA bundle. */}}
  {{- range $isCritical := list false true }}
  {{- /* Bindings go apart from new pods, because even a match condition that is true at once slows each bind. */}}
  {{- range $isPod := list false true }}
  - name: {{ if $isCritical }}critical-{{ end }}{{ if $isPod }}pod-{{ end }}placement.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" $ "path" "/admit/placement") | nindent 4 }}
    failurePolicy: {{ ternary "Fail" "Ignore" (and $v.strict (eq $v.mode "enforce") (not $isCritical)) }}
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
  {{- if eq (include "lastcall.letFinish" .) "true" }}
  - name: eviction.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/admit/eviction") | nindent 4 }}
    failurePolicy: Ignore
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods/eviction]
        scope: Namespaced
    {{- include "lastcall.guardedNamespaces" . | nindent 4 }}
  {{- end }}
