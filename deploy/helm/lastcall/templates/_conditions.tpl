{{/* In CEL: this is Karpenter's last write to a NodeClaim before it calls the cloud. */}}
{{- define "lastcall.isLastWrite" -}}
(has(object.status) && has(object.status.conditions) && object.status.conditions.exists(c, c.type == 'Drained' && c.status == 'Unknown') &&
!(has(oldObject.status) && has(oldObject.status.conditions) && oldObject.status.conditions.exists(c, c.type == 'Drained')))
{{- end }}

{{/*
In CEL: that write may still wait for a lastcall that is down. The condition's time is the write's.
The annotation is compared as text, because an error here would refuse the write for ever.
*/}}
{{- define "lastcall.isWithinLimit" -}}
{{- $deadline := "'karpenter.sh/nodeclaim-termination-timestamp'" -}}
(has(object.metadata.deletionTimestamp) && {{ include "lastcall.isNotUngated" . }} &&
object.status.conditions.exists(c, c.type == 'Drained' && has(c.lastTransitionTime) &&
timestamp(c.lastTransitionTime) < timestamp(object.metadata.deletionTimestamp) + duration('{{ include "lastcall.millis" .Values.letFinish.limit }}ms') &&
(!has(object.metadata.annotations) || !({{ $deadline }} in object.metadata.annotations) ||
c.lastTransitionTime < object.metadata.annotations[{{ $deadline }}])))
{{- end }}

{{- define "lastcall.isNotUngated" -}}
(!has(object.metadata.annotations) || !('lastcall.internal/ungated' in object.metadata.annotations) ||
object.metadata.annotations['lastcall.internal/ungated'] != 'true')
{{- end }}

{{- define "lastcall.nodeUpdates" -}}
rules:
  - apiGroups: [""]
    apiVersions: [v1]
    operations: [UPDATE]
    resources: [nodes]
    scope: Cluster
{{- end }}
