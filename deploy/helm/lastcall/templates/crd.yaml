{{- /* A template rather than a file in crds/, which Helm would never upgrade. */ -}}
{{- $crd := .Files.Get "files/crd.json" | fromJson -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $crd.metadata.name }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
  annotations:
    # Deleting the CRD would delete the audit trail.
    helm.sh/resource-policy: keep
spec: {{- toYaml $crd.spec | nindent 2 }}
