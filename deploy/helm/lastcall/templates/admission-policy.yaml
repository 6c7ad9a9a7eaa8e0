{{/* In CEL: this map of the object's metadata is as it was, but for some keys. Takes field and keys. */}}
{{- define "lastcall.changesOnly" -}}
{{- $new := printf "object.metadata.?%s.orValue({})" .field -}}
{{- $old := printf "oldObject.metadata.?%s.orValue({})" .field -}}
{{ $new }}.all(key, key in {{ .keys }} || {{ $old }}[?key] == {{ $new }}[?key]) &&
{{ $old }}.all(key, key in {{ .keys }} || key in {{ $new }})
{{- end }}

{{/* In CEL: the owners of this object, less those that a hand-over is between. */}}
{{- define "lastcall.otherOwners" -}}
{{ . }}.metadata.?ownerReferences.orValue([]).filter(it, it.apiVersion != 'apps/v1' || !(it.kind in ['ReplicaSet', 'Deployment']))
{{- end }}

{{/* In CEL: this object's controller is of that kind. Takes the two as a list. */}}
{{- define "lastcall.isControlledBy" -}}
{{ first . }}.metadata.?ownerReferences.orValue([]).exists(it, it.?controller.orValue(false) && it.kind == '{{ last . }}')
{{- end }}

{{- $replaces := include "lastcall.replacesFirst" . -}}
{{- $name := include "lastcall.fullname" . -}}
{{- if and (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) (dig "enabled" true (.Values.admissionPolicy | default dict)) }}
# RBAC cannot limit a patch to some fields.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes{{ if or .Values.letFinish.enabled $replaces }}, pods{{ end }}]
      - apiGroups: [karpenter.sh]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [nodeclaims]
  matchConditions:
    - name: is-from-lastcall
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}'
  variables:
    {{- $label := "'lastcall.internal/being-replaced'" }}
    {{- $isOn := printf "%t && request.resource.resource == 'pods'" (not (empty $replaces)) }}
    - name: handsOver
      expression: >-
        {{ $isOn }} && {{ $label }} in object.metadata.?labels.orValue({}) &&
        {{ include "lastcall.isControlledBy" (list "oldObject" "ReplicaSet") }} &&
        {{ include "lastcall.isControlledBy" (list "object" "Deployment") }}
    - name: handsBack
      expression: >-
        {{ $isOn }} && {{ $label }} in oldObject.metadata.?labels.orValue({}) && !({{ $label }} in object.metadata.?labels.orValue({})) &&
        (object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences ||
        {{ include "lastcall.isControlledBy" (list "object" "ReplicaSet") }})
    - name: labels
      expression: >-
        request.resource.resource == 'nodes' ? ['lastcall.internal/closed'] :
        variables.handsOver || variables.handsBack ? [{{ $label }}] : []
    - name: annotations
      # A hand-over may set an autoscaler's annotation only where the author has not.
      expression: >-
        variables.handsOver || variables.handsBack ?
        ['lastcall.internal/hand-over'] + ['karpenter.sh/do-not-disrupt', 'cluster-autoscaler.kubernetes.io/safe-to-evict']
        .filter(key, !(key in (variables.handsOver ? oldObject : object).metadata.?annotations.orValue({}))) :
        ['lastcall.internal/' + {'nodes': 'closing', 'nodeclaims': 'held-until', 'pods': 'wait-ends'}[request.resource.resource]]
  validations:
    - message: lastcall may not change the spec, the owners or the finalizers
      reason: Forbidden
      expression: >-
        object.?spec == oldObject.?spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        (variables.handsOver || variables.handsBack ?
        {{ include "lastcall.otherOwners" "object" }} ==
        {{ include "lastcall.otherOwners" "oldObject" }} :
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences)
    - message: lastcall may change only its own label
      reason: Forbidden
      expression: >- {{- include "lastcall.changesOnly" (dict "field" "labels" "keys" "variables.labels") | nindent 8 }}
    - message: lastcall may change only its own annotation
      reason: Forbidden
      expression: >- {{- include "lastcall.changesOnly" (dict "field" "annotations" "keys" "variables.annotations") | nindent 8 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
