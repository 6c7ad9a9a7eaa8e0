apiVersion: v1
kind: Service
metadata:
  name: {{ include "lastcall.fullname" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "lastcall.selectorLabels" . | nindent 4 }}
    app.kubernetes.io/component: server
  ports:
    - name: https
      port: {{ int .Values.service.port }}
      targetPort: https
    - name: metrics
      port: {{ int .Values.ports.metrics }}
      targetPort: metrics
    {{- if .Values.grpcProxy.enabled }}
    - name: grpc
      port: {{ int .Values.grpcProxy.port }}
      targetPort: grpc
    {{- end }}
