{{- if eq .Values.certificates.mode "certManager" -}}
{{- $name := include "lastcall.fullname" . -}}
{{- $certificates := .Values.certificates -}}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  secretName: {{ include "lastcall.secretName" . }}
  duration: {{ include "lastcall.millis" $certificates.validity }}ms
  dnsNames:
    - {{ $name }}.{{ .Release.Namespace }}.svc
    - {{ $name }}.{{ .Release.Namespace }}.svc.cluster.local
  privateKey:
    algorithm: ECDSA
    rotationPolicy: Always
  issuerRef: {{- $certificates.certManager.issuerRef | default (dict "name" (printf "%s-ca" $name)) | toYaml | nindent 4 }}
{{- if not $certificates.certManager.issuerRef }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-self-signed
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
# A CA of its own, so that renewing the serving certificate leaves the CA bundle as it is.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: lastcall CA
  secretName: {{ $name }}-ca
  duration: {{ include "lastcall.millis" $certificates.caValidity }}ms
  privateKey:
    algorithm: ECDSA
    # With the same key, certificates from before and after a renewal verify under either CA.
    rotationPolicy: Never
  issuerRef:
    name: {{ $name }}-self-signed
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  ca:
    secretName: {{ $name }}-ca
{{- end }}
{{- end }}
