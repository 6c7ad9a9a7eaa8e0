{{- /* A template rather than files in crds/, which Helm would never upgrade. */ -}}
{{- if .Values.crds.install }}
{{- range list "crd" "record-crd" }}
{{- $crd := $.Files.Get (printf "files/%s.json" .) | fromJson }}
{{- $name := $crd.metadata.name }}
{{- /* One that an uninstalled release left behind is still marked as its own, and Helm will not touch it. */}}
{{- $stored := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- $owner := printf "%s/%s" (dig "metadata" "annotations" "meta.helm.sh/release-namespace" $.Release.Namespace $stored) (dig "metadata" "annotations" "meta.helm.sh/release-name" $.Release.Name $stored) }}
{{- if eq $owner (printf "%s/%s" $.Release.Namespace $.Release.Name) }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $name }}
  labels: {{- include "lastcall.labels" $ | nindent 4 }}
  annotations:
    # Deleting the CRD would delete the audit trail.
    helm.sh/resource-policy: keep
spec: {{- toYaml $crd.spec | nindent 2 }}
{{- else if ne (dig "metadata" "labels" "app.kubernetes.io/version" "" $stored) $.Chart.AppVersion }}
{{- fail (printf "the CRD %s is of another version and belongs to release %s. If that release is gone, hand the CRD over: kubectl annotate --overwrite crd %s meta.helm.sh/release-namespace=%s meta.helm.sh/release-name=%s" $name $owner $name $.Release.Namespace $.Release.Name) }}
{{- end }}
{{- end }}
{{- end }}
