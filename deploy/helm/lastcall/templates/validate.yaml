{{- /* Combinations of values that the schema cannot rule out. This file renders nothing. */ -}}
{{- $v := .Values -}}
{{- $certificates := $v.certificates -}}

{{- range list
  (list "commitBound" $v.commitBound "1s" "1h")
  (list "leaseDuration" $v.leaseDuration "1s" "1h")
  (list "drainDelay" $v.drainDelay "0s" "24h")
  (list "maxTaintAge" $v.maxTaintAge "1s" "3650d")
  (list "history.maxAge" $v.history.maxAge "1s" "3650d")
  (list "taintGate.window" $v.taintGate.window "1s" "24h")
  (list "letFinish.limit" $v.letFinish.limit "1s" "7d")
  (list "letFinish.cordonLimit" ($v.letFinish.cordonLimit | default "1s") "1s" "7d")
  (list "replaceFirst.limit" (dig "replaceFirst" "limit" "5m" $v.AsMap) "2s" "24h")
  (list "certificates.validity" $certificates.validity (ternary "1h" "5s" (eq $certificates.mode "certManager")) "36600d")
  (list "certificates.caValidity" $certificates.caValidity "15s" "36600d")
-}}
{{- $millis := include "lastcall.millis" (index . 1) | int64 -}}
{{- if lt $millis (include "lastcall.millis" (index . 2) | int64) -}}
{{- fail (printf "%s is %s, but must be at least %s" (index . 0) (index . 1) (index . 2)) -}}
{{- else if gt $millis (include "lastcall.millis" (index . 3) | int64) -}}
{{- fail (printf "%s is %s, but must be at most %s" (index . 0) (index . 1) (index . 3)) -}}
{{- end -}}
{{- end -}}

{{- if and $v.letFinish.jobs (not $v.letFinish.enabled) -}}
{{- fail "letFinish.jobs needs letFinish.enabled" -}}
{{- end -}}

{{- $word := "[A-Za-z0-9]([-\\w.]{0,61}[A-Za-z0-9])?" -}}
{{- $key := printf "\\s*([a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?%s" $word -}}
{{- $value := printf "\\s*(%s)?\\s*" $word -}}
{{- $term := printf "(\\s*!%s\\s*|%s(\\s*(!=|==|=)%s|\\s+(in|notin)\\s*\\(%s(,%s)*\\))?\\s*)" $key $key $value $value $value -}}
{{- if not (regexMatch (printf "^(\\s*|%s(,%s)*)$" $term $term) $v.enforceOn) -}}
{{- fail (printf "enforceOn is %q, which is not a label selector: write one like \"pool in (ci,batch),!spot\"" $v.enforceOn) -}}
{{- end -}}

{{- if has $v.canaryNamespace (concat $v.exemptNamespaces $v.criticalNamespaces) -}}
{{- fail (printf "canaryNamespace is %s, which is also in exemptNamespaces or criticalNamespaces: name an ordinary namespace" $v.canaryNamespace) -}}
{{- end -}}
{{- if and $v.strict (eq $v.canaryNamespace .Release.Namespace) -}}
{{- fail (printf "canaryNamespace is %s, which as lastcall's own namespace fails open despite strict: install into a namespace of its own" $v.canaryNamespace) -}}
{{- end -}}
{{- if and $v.strict (eq $v.mode "enforce") (eq (int $v.replicaCount) 0) -}}
{{- fail "strict with replicaCount 0 would refuse every placement: turn strict off first" -}}
{{- end -}}

{{- $taints := concat $v.taints.terminating $v.taints.draining $v.taints.involuntary -}}
{{- if ne (len $taints) (len (uniq $taints)) -}}
{{- fail "a key appears twice in taints.terminating, taints.draining and taints.involuntary: keep one" -}}
{{- end -}}
{{- if and $v.taintGate.enabled (not (concat $v.taints.terminating $v.taints.draining)) -}}
{{- fail "taintGate.enabled needs a key in taints.terminating or taints.draining" -}}
{{- end -}}

{{- if and $v.hostNetwork (has 10250 (list (int $v.ports.https) (int $v.ports.metrics))) -}}
{{- fail "with hostNetwork the kubelet owns port 10250: set ports.https and ports.metrics to ports that are free on your nodes" -}}
{{- end -}}
{{- if and $v.hostNetwork $v.networkPolicy.enabled -}}
{{- fail "networkPolicy.enabled has no effect on pods with hostNetwork: turn one of them off" -}}
{{- end -}}
{{- if has (int $v.ports.metrics) (list (int $v.ports.https) (int $v.service.port)) -}}
{{- fail "ports.metrics must differ from ports.https and service.port" -}}
{{- end -}}

{{- if ne (eq $certificates.mode "existingSecret") (not (empty $certificates.existingSecret)) -}}
{{- fail "certificates.existingSecret and certificates.mode=existingSecret go together: set both or neither" -}}
{{- end -}}
{{- if and $certificates.caBundle (ne $certificates.mode "existingSecret") -}}
{{- fail "certificates.caBundle needs certificates.mode=existingSecret" -}}
{{- end -}}
{{- with $certificates.certManager.issuerRef -}}
{{- if or (not .name) (ne $certificates.mode "certManager") -}}
{{- fail "certificates.certManager.issuerRef needs a name, and certificates.mode=certManager" -}}
{{- end -}}
{{- end -}}
{{- if gt (include "lastcall.millis" $certificates.validity | int64) (include "lastcall.millis" $certificates.caValidity | int64) -}}
{{- fail "certificates.validity must not be longer than certificates.caValidity" -}}
{{- end -}}
{{- if and $v.clientAuth.name (not $v.clientAuth.caConfigMap) -}}
{{- fail "clientAuth.name needs clientAuth.caConfigMap" -}}
{{- end -}}

{{- if $v.grpcProxy.enabled -}}
{{- range list "provider" "serverSecret" "providerSecret" -}}
{{- if not (get $v.grpcProxy .) -}}
{{- fail (printf "grpcProxy.enabled needs grpcProxy.%s" .) -}}
{{- end -}}
{{- end -}}
{{- if has (int $v.grpcProxy.port) (list (int $v.ports.https) (int $v.ports.metrics) (int $v.service.port) (ternary 10250 0 $v.hostNetwork)) -}}
{{- fail "grpcProxy.port must differ from ports.https, ports.metrics and service.port, and with hostNetwork from the kubelet's 10250" -}}
{{- end -}}
{{- end -}}

{{- range $key, $_ := $v.extraLabels -}}
{{- if has $key (list "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/version" "app.kubernetes.io/managed-by" "app.kubernetes.io/component") -}}
{{- fail (printf "extraLabels may not set %s, which the chart uses" $key) -}}
{{- end -}}
{{- end -}}
