# Durations are whole numbers with the units ms, s, m, h or d: 40s, 1m30s, 7d.

image:
  # Where you pushed the image. There is no public one: build it with `make dist`.
  repository: lastcall
  # Defaults to the chart's appVersion.
  tag: ""
  # Pins the image (sha256:...), and takes the place of the tag.
  digest: ""
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
  # Names of Secrets to pull with.
  pullSecrets: []

global:
  # A registry that takes the place of the one in image.repository, as a parent chart may set.
  imageRegistry: ""
# The name of the Deployment, the Service and the other objects. Empty derives it from the release.
fullnameOverride: ""
crds:
  # Install and upgrade the two CRDs. Turn it off if you apply them yourself.
  install: true
tests:
  # Install the pod that `helm test` runs, and its rights.
  enabled: true
serviceAccount:
  # Annotations for the replicas' ServiceAccount.
  annotations: {}
admissionPolicy:
  # From Kubernetes 1.30, a ValidatingAdmissionPolicy that lets that account change only lastcall's
  # own labels and annotations.
  enabled: true

# Two keep the gates up through the loss of a node.
replicaCount: 2
disruptionBudget:
  # A PodDisruptionBudget for the replicas.
  enabled: true
  # How many replicas may be evicted at a time, as a number or a percentage.
  maxUnavailable: 1

# enforce, or audit: nothing is denied, held or changed, and what would have happened is recorded.
# A clearance that a caller asks for is enforced in both.
mode: enforce
# A node label selector, such as "pool in (ci,batch)". Other nodes stay in audit. Empty means all.
enforceOn: ""
# Refuse placements while lastcall cannot answer, except in criticalNamespaces. Not in audit mode.
strict: false
# Guarded, but never held up by lastcall being down, so that the cluster can always restart.
# lastcall's own namespace is always one of them. Your list replaces this one.
criticalNamespaces:
  - kube-system
  - calico-system
  - cilium
  - kube-flannel
  - tigera-operator
# Pods in these namespaces may land on any node. So may those in a namespace that is labelled
# lastcall.internal/ignore.
exemptNamespaces: []
# Where each replica sends its dry-run canary. It must exist, and be neither critical nor exempt.
canaryNamespace: default

taintGate:
  # Hold an autoscaler's scale-down taint until the node is checked, and refuse it if only that saves a pod.
  enabled: true
  # Also refuse the taint when there is no verdict. null follows `strict`.
  strict: null
  # A pod that arrived this recently may have been missed.
  window: 60s
  # Cluster Autoscaler looks at a node again after its taint, so the taint only has to wait for
  # placements in flight. null goes by the autoscaler's own pod, or else by the cluster's version.
  autoscalerLooksAgain: null

cordonGate:
  # A cordon closes a node, and waits up to 10 s for placements in flight. It is never refused.
  enabled: true

deletionGate:
  # Keep Karpenter from terminating a machine that has workload: wait for the jobs that its drain
  # leaves behind, and evict the other pods. It needs no Karpenter.
  enabled: true

steering:
  # Label closed nodes, and give new pods that tolerate their taints an affinity that avoids them.
  enabled: true
  # Do the same for cordoned nodes. A pod that names the cordon in a toleration only prefers others.
  cordoned: true

letFinish:
  # Hold the eviction of a pod that is annotated lastcall.internal/let-finish from a draining node.
  enabled: false
  # Do the same for every pod whose restartPolicy is Never or OnFailure, unless it is known never to end.
  jobs: false
  # Narrows `jobs` to some namespaces, with matchLabels and matchExpressions. Empty means all.
  namespaceSelector: {}
  # For how long after the first attempt to evict it a job is waited for, unless its annotation
  # says otherwise. It also bounds the deletion gate.
  limit: 1h
  # The same on a node that is only cordoned, for drainers with a deadline that lastcall cannot
  # tell apart. null follows `limit`.
  cordonLimit: null
  # Let evictions through while lastcall cannot answer, which evicts held jobs. Otherwise they fail,
  # except in criticalNamespaces.
  failOpen: false

replaceFirst:
  # Start the replacement of a Deployment's pod before that pod is evicted from a draining node.
  # A pod that must never run twice opts out with the annotation lastcall.internal/replace-first: "false".
  enabled: false
  # For how long the eviction waits for the replacement to become available.
  limit: 5m
  # Narrows it to some namespaces, with matchLabels and matchExpressions. Empty means all.
  namespaceSelector: {}

# The keys of the taints that close a node.
taints:
  # Their owner may terminate the node without another look.
  terminating:
    - ToBeDeletedByClusterAutoscaler
  # Their owner drains the pods that it finds.
  draining:
    - karpenter.sh/disrupted
    - karpenter.sh/disruption
    - atlassian.com/escalator
    - atlassian.com/escalator-force
    - medik8s.io/drain
  # The machine is going whatever lastcall says, so these are never refused.
  involuntary:
    - aws-node-termination-handler/spot-itn
    - aws-node-termination-handler/scheduled-maintenance
    - aws-node-termination-handler/asg-lifecycle-termination
    - aws-node-termination-handler/rebalance-recommendation
    - cloud.google.com/impending-node-termination
    - node.cloudprovider.kubernetes.io/shutdown
    - node.kubernetes.io/out-of-service
    - autoscaling.cast.ai/draining
# A taint or a cordon stops closing its node once nothing was evicted or waited for there for this long.
maxTaintAge: 15m
# Pods with a lower priority are not workload. Match Cluster Autoscaler's
# --expendable-pods-priority-cutoff.
priorityCutoff: -10

# The longest that the API server may take to store an admitted write. It gives up after 34s, so
# the guarantee needs more than that, unless its --request-timeout is shorter.
commitBound: 40s
# How long a replica keeps allowing placements after it last reached the API server.
leaseDuration: 10s
# How long a stopping replica keeps answering, while the Service stops sending to it. The pod's
# grace period is this, plus commitBound, plus 10 s.
drainDelay: 5s

# How long the API server waits for a gate's answer, from 3 to 30. Steering always gets 1, and a cordon 10.
webhookTimeoutSeconds: 3

# Ended clearances and the pages of the record stay as the audit trail.
history:
  # Older ones are deleted.
  maxAge: 7d
  # How many of each are kept. Among clearances, routine Safe ones are deleted first.
  maxCount: 1000

certificates:
  # selfManaged, certManager or existingSecret.
  mode: selfManaged
  # How long a serving certificate lasts (selfManaged and certManager).
  validity: 90d
  # How long a CA lasts (selfManaged, and certManager without an issuerRef).
  caValidity: 1825d
  # With the mode existingSecret: a Secret in this namespace with tls.crt, tls.key and ca.crt.
  existingSecret: ""
  # With the mode existingSecret: the CAs to trust as PEM, if the Secret has no ca.crt.
  caBundle: ""
  certManager:
    # The issuer's name, kind and group. Empty makes a CA for lastcall alone.
    issuerRef: {}

# Requires the API server's client certificate on the admission routes. The API server must be
# set up to send one, which managed clusters rarely allow.
clientAuth:
  # A ConfigMap in this namespace whose ca.crt signed that certificate. Empty turns this off.
  caConfigMap: ""
  # The common name that the certificate must have. Empty accepts any.
  name: ""

# Stands between Cluster Autoscaler and its externalgrpc provider, and fails unsafe deletions.
grpcProxy:
  # Needs the provider and both Secrets.
  enabled: false
  # The provider's HOST:PORT.
  provider: ""
  # The proxy's port, on the replicas and on the Service.
  port: 8086
  # A Secret with the proxy's serving certificate (tls.crt, tls.key) and the autoscaler's CA (ca.crt).
  serverSecret: ""
  # A Secret with the proxy's client certificate (tls.crt, tls.key) and the provider's CA (ca.crt).
  providerSecret: ""

ports:
  # Admission and the callback. Private GKE control planes reach only 443 and 10250.
  https: 10250
  # /metrics, /healthz and /readyz, over plain HTTP.
  metrics: 8080
service:
  # The Service's HTTPS port.
  port: 443
# For clusters whose API server cannot reach pods. Also set ports.https: the kubelet owns 10250.
hostNetwork: false

networkPolicy:
  # Limit the traffic that reaches the replicas to their ports and these peers.
  enabled: false
  # Peers that may reach the https port. Include the API server. Empty means anyone.
  httpsFrom: []
  # Peers that may reach the metrics port. Empty means anyone.
  metricsFrom: []
  # Peers that may reach the gRPC proxy's port. Empty means anyone.
  grpcFrom: []

monitoring:
  serviceMonitor:
    # A ServiceMonitor for the Prometheus operator.
    enabled: false
    # Labels that your Prometheus selects it by.
    labels: {}
    # How often to scrape, such as 30s. Empty leaves it to your Prometheus.
    interval: ""
  alerts:
    # A PrometheusRule with lastcall's alerts.
    enabled: false
    # Labels that your Prometheus selects it by.
    labels: {}
    # The names of alerts to leave out, such as LastcallStuckTaint.
    disabled: []
    # Where you have published docs/runbook.md. Each alert gets a runbook_url for its section there.
    runbookUrl: ""
  dashboard:
    # A ConfigMap with a Grafana dashboard.
    enabled: false
    # Labels that your Grafana finds it by.
    labels:
      grafana_dashboard: "1"

# error, warn, info, debug (also logs allowed placements) or trace (also the libraries).
logLevel: info
# More environment variables. Every server flag has one: LASTCALL_LEDGER_CAPACITY, for example.
extraEnv: []

# Each replica's resources. There is no CPU limit, because throttling would delay every placement.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
  limits:
    memory: 256Mi
# Keeps the replicas from being preempted. Empty means no priority class.
priorityClassName: system-cluster-critical
# The nodes that the replicas may run on.
nodeSelector:
  kubernetes.io/os: linux
# The replicas' tolerations. Unless these say otherwise, a replica leaves a lost node after 20 s.
tolerations: []
# The replicas' affinity.
affinity: {}
# How the replicas are spread. The chart adds the selector. With one for zones, a node that has no
# zone label is not scored at all.
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
# The pods' security context. On OpenShift, set runAsUser and runAsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
# The containers' security context.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
# More labels for every object, pods included.
extraLabels: {}
# More annotations for the replicas' pods.
podAnnotations: {}
