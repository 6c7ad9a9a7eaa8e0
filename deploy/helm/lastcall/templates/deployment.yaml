{{- $name := include "lastcall.fullname" . -}}
{{- $v := .Values -}}
{{- /* Old replicas must not count when new ones are spread. Before 1.27, a label tells them apart. */ -}}
{{- $knowsRollouts := semverCompare ">=1.27.0-0" .Capabilities.KubeVersion.Version -}}
{{- $rollout := printf "lastcall.internal/rollout: %q" (list .Chart.Version (omit $v "replicaCount") | toJson | sha256sum | trunc 10) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lastcall.labels" . | nindent 4 }}
spec:
  replicas: {{ int $v.replicaCount }}
  strategy:
    rollingUpdate:
      maxSurge: 1
      {{- if and $v.hostNetwork (gt (int $v.replicaCount) 1) }}
      # A new replica needs a node where its ports are free, and there may be no spare one.
      maxUnavailable: 1
      {{- else }}
      maxUnavailable: 0
      {{- end }}
  selector:
    matchLabels:
      {{- include "lastcall.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        {{- include "lastcall.labels" . | nindent 8 }}
        app.kubernetes.io/component: server
        {{- if not $knowsRollouts }}
        {{ $rollout }}
        {{- end }}
      {{- with $v.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "lastcall.podSettings" . | nindent 6 }}
      {{- with $v.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- if $v.hostNetwork }}
      hostNetwork: true
      {{- end }}
      # A leaving replica drains, and then acknowledges until its ledger is empty.
      terminationGracePeriodSeconds: {{ div (add (include "lastcall.millis" $v.drainDelay) (include "lastcall.millis" $v.commitBound) 10999) 1000 }}
      {{- with $v.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- range $v.topologySpreadConstraints }}
        - {{- toYaml . | nindent 10 }}
          {{- if $knowsRollouts }}
          matchLabelKeys: [pod-template-hash]
          {{- end }}
          labelSelector:
            matchLabels:
              {{- include "lastcall.selectorLabels" $ | nindent 14 }}
              app.kubernetes.io/component: server
              {{- if not $knowsRollouts }}
              {{ $rollout }}
              {{- end }}
        {{- end }}
      containers:
        - name: lastcall
          {{- include "lastcall.containerSettings" . | nindent 10 }}
          command: [/lastcall]
          args:
            - --https-port={{ int $v.ports.https }}
            - --metrics-port={{ int $v.ports.metrics }}
            - --mode={{ $v.mode }}
            {{- with $v.enforceOn }}
            - {{ printf "--enforce-on=%s" . | quote }}
            {{- end }}
            - --commit-bound={{ $v.commitBound }}
            - --lease-duration={{ $v.leaseDuration }}
            - --drain-delay={{ $v.drainDelay }}
            - --max-taint-age={{ $v.maxTaintAge }}
            - --priority-cutoff={{ int $v.priorityCutoff }}
            - --terminating-taints={{ join "," $v.taints.terminating }}
            - --draining-taints={{ join "," $v.taints.draining }}
            - --involuntary-taints={{ join "," $v.taints.involuntary }}
            - --exempt-namespaces={{ join "," $v.exemptNamespaces }}
            - --critical-namespaces={{ join "," $v.criticalNamespaces }}
            - --taint-gate={{ $v.taintGate.enabled }}
            - --taint-gate-strict={{ include "lastcall.taintGateStrict" . }}
            - --taint-gate-window={{ $v.taintGate.window }}
            {{- if kindIs "bool" $v.taintGate.autoscalerLooksAgain }}
            - --autoscaler-looks-again={{ $v.taintGate.autoscalerLooksAgain }}
            {{- end }}
            - --kubernetes-minor={{ (semver .Capabilities.KubeVersion.Version).Minor }}
            - --cordon-gate={{ $v.cordonGate.enabled }}
            - --deletion-gate={{ $v.deletionGate.enabled }}
            {{- if $v.steering.enabled }}
            - --steering=true
            - --steering-cordoned={{ $v.steering.cordoned }}
            - --mutating-webhook-configuration={{ include "lastcall.steeringName" . }}
            {{- end }}
            {{- if $v.letFinish.enabled }}
            - --let-finish=true
            - --let-finish-jobs={{ $v.letFinish.jobs }}
            - {{ printf "--let-finish-namespaces=%s" (include "lastcall.namespaces" (dict "root" . "feature" "letFinish")) | quote }}
            - --let-finish-fail-open={{ $v.letFinish.failOpen }}
            {{- end }}
            - --let-finish-limit={{ $v.letFinish.limit }}
            {{- with $v.letFinish.cordonLimit }}
            - --let-finish-cordon-limit={{ . }}
            {{- end }}
            {{- if include "lastcall.replacesFirst" . }}
            - --replace-first=true
            - {{ printf "--replace-first-namespaces=%s" (include "lastcall.namespaces" (dict "root" . "feature" "replaceFirst")) | quote }}
            {{- with $v.replaceFirst.limit }}
            - --replace-first-limit={{ . }}
            {{- end }}
            {{- end }}
            - --canary-namespace={{ $v.canaryNamespace }}
            - --history-max-age={{ $v.history.maxAge }}
            - --history-max-count={{ int $v.history.maxCount }}
            - --service-name={{ $name }}
            - --webhook-configuration={{ $name }}
            - --certificate-secret={{ include "lastcall.secretName" . }}
            - --inject-ca-bundle={{ include "lastcall.injectsCaBundle" . }}
            {{- if eq $v.certificates.mode "selfManaged" }}
            - --certificate-mode=self-managed
            - --certificate-validity={{ $v.certificates.validity }}
            - --ca-validity={{ $v.certificates.caValidity }}
            {{- else }}
            - --certificate-mode=external
            {{- end }}
            {{- if $v.clientAuth.caConfigMap }}
            - --client-ca-file=/client-ca/ca.crt
            {{- end }}
            {{- with $v.clientAuth.name }}
            - {{ printf "--client-name=%s" . | quote }}
            {{- end }}
            {{- if $v.grpcProxy.enabled }}
            - --grpc-provider={{ $v.grpcProxy.provider }}
            - --grpc-port={{ int $v.grpcProxy.port }}
            - --grpc-server-tls=/grpc-server/
            - --grpc-provider-tls=/grpc-provider/
            {{- end }}
            - --log-format=json
            - {{ printf "--log-level=%s" $v.logLevel | quote }}
          env:
            - name: LASTCALL_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: LASTCALL_POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            {{- with $v.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: https
              containerPort: {{ int $v.ports.https }}
            - name: metrics
              containerPort: {{ int $v.ports.metrics }}
            {{- if $v.grpcProxy.enabled }}
            - name: grpc
              containerPort: {{ int $v.grpcProxy.port }}
            {{- end }}
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
      {{- $volumes := list }}
      {{- with $v.clientAuth.caConfigMap }}
      {{- $volumes = append $volumes (dict "name" "client-ca" "configMap" (dict "name" .)) }}
      {{- end }}
      {{- if $v.grpcProxy.enabled }}
      {{- $volumes = append $volumes (dict "name" "grpc-server" "secret" (dict "secretName" $v.grpcProxy.serverSecret)) }}
      {{- $volumes = append $volumes (dict "name" "grpc-provider" "secret" (dict "secretName" $v.grpcProxy.providerSecret)) }}
      {{- end }}
      {{- with $volumes }}
          volumeMounts:
            {{- range . }}
            - name: {{ .name }}
              mountPath: /{{ .name }}
              readOnly: true
            {{- end }}
      volumes: {{- toYaml . | nindent 8 }}
      {{- end }}
