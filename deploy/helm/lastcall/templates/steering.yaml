{{- if .Values.steering.enabled }}
{{- $hasMatchConditions := semverCompare ">=1.28.0-0" .Capabilities.KubeVersion.Version }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "lastcall.webhookMetadata" . }}
webhooks:
  - name: pod-steering.lastcall.internal
    {{- include "lastcall.webhook" (dict "root" . "path" "/steer/pod" "seconds" 1) | nindent 4 }}
    failurePolicy: Ignore
    {{- /* A later webhook may add a toleration. Only a webhook that was called is called again, so no match condition may ask for one. */}}
    reinvocationPolicy: IfNeeded
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods]
        scope: Namespaced
    {{- include "lastcall.guardedNamespaces" . | nindent 4 }}
    {{- if $hasMatchConditions }}
    matchConditions:
      - name: goes-to-the-scheduler-or-loses-its-affinity
        expression: >-
          request.operation == 'CREATE'
          ? !has(object.spec.nodeName) && !has(object.spec.schedulingGates)
          : has(oldObject.spec.schedulingGates)
          ? !has(object.spec.schedulingGates)
          : has(oldObject.spec.affinity) &&
          (!has(object.spec.affinity) || object.spec.affinity != oldObject.spec.affinity)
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
