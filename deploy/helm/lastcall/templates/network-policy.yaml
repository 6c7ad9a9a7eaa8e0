{{- if .Values.networkPolicy.enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "lastcall.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "lastcall.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: server
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: https
      {{- with .Values.networkPolicy.httpsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports:
        - port: metrics
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if .Values.grpcProxy.enabled }}
    - ports:
        - port: grpc
      {{- with .Values.networkPolicy.grpcFrom }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}
