# shellcheck shell=bash
# What happens to a release on real nodes, from install to uninstall.
set -euo pipefail
# shellcheck source=tests/nodes/cluster.sh
. "${KIT:?run this through make test-nodes}/cluster.sh"

story() { printf '%4ss  %s\n' "$SECONDS" "$1"; }
quietly() { "$@" > "$STATE/last" 2>&1 || fail "$*: $(cat "$STATE/last")"; }
says() { grep -qF -- "$1" <<< "$("${@:2}" 2>&1)"; }

# Usage: refused REASON COMMAND...
refused() {
    ! "${@:2}" > "$STATE/last" 2>&1 || fail "it was allowed: ${*:2}"
    grep -qF -- "$1" "$STATE/last" || fail "no '$1' in: $(cat "$STATE/last")"
}

# Usage: run_pod NAME SECONDS SPEC_FIELDS [FLAG...]
run_pod() {
    kubectl run "$1" --image=shell:1 --restart=Never "${@:4}" \
        --overrides="{\"spec\": {\"terminationGracePeriodSeconds\": 1, $3}}" \
        --command -- /busybox sleep "$2"
}

reaches() { quietly kubectl wait --for="jsonpath={.status.phase}=$2" --timeout=120s "pod/$1"; }
node_of() { kubectl get pod "$1" -o 'jsonpath={.spec.nodeName}'; }

# The nodes of the replicas that are ready and are staying.
# shellcheck disable=SC2016
replica_nodes() {
    kubectl get pods -n lastcall -l app.kubernetes.io/component=server -o go-template='{{range .items}}
        {{- if not .metadata.deletionTimestamp}}{{$node := .spec.nodeName}}{{range .status.conditions}}
        {{- if and (eq .type "Ready") (eq .status "True")}}{{println $node}}{{end}}{{end}}{{end}}{{end}}' | sort
}
two_are_ready() { [ "$(replica_nodes | wc -l)" = 2 ]; }
assert_spread() { [ "$(replica_nodes | uniq | wc -l)" = 2 ] || fail "the replicas are on: $(replica_nodes)"; }

# The node "closed" exists only in the API server, and stays closed while replicas come and go.
late_pod() { run_pod late 1 '"nodeName": "closed"' --dry-run=server; }
stays_guarded_during() {
    "$@" > "$STATE/during" 2>&1 &
    local change=$! checks=0
    while kill -0 "$change" 2> /dev/null; do
        refused "is being removed" late_pod
        checks=$((checks + 1))
    done
    wait "$change" || fail "$*: $(cat "$STATE/during")"
    echo "       $checks placements meanwhile were all denied"
}

tolerates_all='"tolerations": [{"operator": "Exists"}]'
autoscaler=ToBeDeletedByClusterAutoscaler

story "start three nodes"
start_control_plane
start_nodes

story "install, and helm test"
quietly helm install lastcall "$KIT/chart.tgz" --namespace lastcall --create-namespace --set letFinish.enabled=true \
    --set replaceFirst.enabled=true
wait_until "both replicas are ready" two_are_ready
assert_spread
quietly helm test lastcall --namespace lastcall --logs
grep -qF "lastcall is working" "$STATE/last" || fail "helm test printed: $(cat "$STATE/last")"
spare=$(printf 'node-%s\n' 1 2 3 | grep -vxF "$(replica_nodes)")
on_spare="\"nodeName\": \"$spare\""

story "the taint gate refuses for a running pod that must not be evicted"
quietly run_pod pinned 600 "$on_spare" --annotations=cluster-autoscaler.kubernetes.io/safe-to-evict=false
reaches pinned Running
refused default/pinned kubectl taint node "$spare" "$autoscaler=1:NoSchedule"
quietly kubectl delete pod pinned

story "the placement gate denies a closed node, and steering finds a tolerating pod another"
wait_until "the empty node is tainted" kubectl taint node "$spare" "$autoscaler=2:NoSchedule"
refused "is being removed" run_pod late 1 "$on_spare"
quietly run_pod tolerant 600 "$tolerates_all"
reaches tolerant Running
[ "$(node_of tolerant)" != "$spare" ] || fail "the tolerating pod is on the closed node"
says lastcall.internal/closed kubectl get pod tolerant -o yaml || fail "the pod was not steered"
quietly kubectl delete pod tolerant
quietly kubectl taint node "$spare" "$autoscaler-"

story "a drained node stays empty, and still takes a pod that asks for it"
wait_until "the node takes pods again" run_pod web 600 "$on_spare"
reaches web Running
quietly kubectl drain "$spare" --force --timeout=120s
wait_until "the cordon has closed the node" says lastcall.internal/closed kubectl get node "$spare" --show-labels
quietly run_pod tolerant 600 "$tolerates_all"
reaches tolerant Running
[ "$(node_of tolerant)" != "$spare" ] || fail "the tolerating pod is on the drained node"
quietly run_pod chosen-before 600 '"schedulerName": "none"'
refused "is cordoned" kubectl create -f - <<< "{\"apiVersion\": \"v1\", \"kind\": \"Binding\",
    \"metadata\": {\"name\": \"chosen-before\"}, \"target\": {\"name\": \"$spare\"}}"
quietly run_pod debug 600 "$on_spare"
reaches debug Running
quietly kubectl delete pod tolerant chosen-before debug
quietly kubectl uncordon "$spare"

story "a job finishes on a draining node"
wait_until "the node takes pods again" run_pod job 15 "$on_spare" --annotations=lastcall.internal/let-finish=true
reaches job Running
kubectl get pod job --watch -o 'jsonpath={.status.phase}{"\n"}' > phases &
quietly kubectl drain "$spare" --force --timeout=120s
grep -qF "eviction held" "$STATE/last" || fail "the drain did not wait: $(cat "$STATE/last")"
grep -qx Succeeded phases || fail "the job did not succeed: $(cat phases)"
wait_until "the audit counts the job" says "job finished" kubectl lastcall audit --pod job
quietly kubectl uncordon "$spare"

story "a service of one replica fails requests in a drain, but none if it is replaced first"
quietly kubectl create -f - << END
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop}
spec:
  selector: {matchLabels: {app: shop}}
  template:
    metadata: {labels: {app: shop}}
    spec:
      terminationGracePeriodSeconds: 3
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - {weight: 100, preference: {matchFields: [{key: metadata.name, operator: In, values: [$spare]}]}}
      containers:
        - name: web
          image: shell:1
          command: [/busybox, sh, -c, "/busybox sleep 8; echo open > /dev/shm/index.html; /busybox httpd -f -p 8080 -h /dev/shm"]
          readinessProbe: {httpGet: {port: 8080}, periodSeconds: 1}
END
quietly kubectl expose deployment shop --port=80 --target-port=8080
shop=$(kubectl get service shop -o 'jsonpath={.spec.clusterIP}')
call_shop() { [ "$("$KIT/shell/busybox" timeout 2 "$KIT/shell/busybox" wget -qO- "http://$shop" 2> /dev/null)" = open ]; }
shop_is_on_spare() {
    kubectl delete pods -l app=shop --field-selector "spec.nodeName!=$spare,status.phase=Running" &&
        [ "$(kubectl get pods -l app=shop -o 'jsonpath={.items[*].spec.nodeName}')" = "$spare" ] && call_shop
}
# Usage: drain_shop ANNOTATION. Prints how many requests failed, and how many there were.
drain_shop() {
    wait_until "the shop answers from the spare node" shop_is_on_spare
    quietly kubectl annotate pods -l app=shop "$1"
    : > answers
    (while [ -e answers ]; do { call_shop && echo ok || echo failed; } >> calls & sleep 0.1; done && wait) &
    local client=$!
    quietly kubectl drain "$spare" --force --timeout=120s
    quietly kubectl rollout status deployment/shop --timeout=120s
    rm answers && wait "$client"
    echo "$(grep -c failed calls) $(wc -l < calls)" && rm calls
    quietly kubectl uncordon "$spare"
}
without=$(drain_shop lastcall.internal/replace-first=false)
with=$(drain_shop unrelated=true)
echo "       ${without/ / of } requests failed without, and ${with/ / of } with"
[ "${without% *}" -gt 0 ] && [ "${with% *}" = 0 ] && [ "${with#* }" -ge 30 ] || fail "that is not as it should be"
quietly kubectl delete deployment,service shop

story "a rollout keeps the guard up, and the replicas apart"
quietly kubectl create -f - <<< '{"apiVersion": "v1", "kind": "Node", "metadata": {"name": "closed"},
    "spec": {"taints": [{"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"}]}}'
wait_until "that node is closed" says "is being removed" late_pod
quietly kubectl label nodes node-1 node-2 topology.kubernetes.io/zone=a
quietly kubectl rollout restart deployment/lastcall -n lastcall
stays_guarded_during kubectl rollout status deployment/lastcall -n lastcall --timeout=120s
assert_spread

story "so does draining a replica's own node"
drained=$(replica_nodes | sed -n 1p)
stays_guarded_during kubectl drain "$drained" --force --timeout=120s
wait_until "both replicas are ready" two_are_ready
assert_spread
quietly kubectl uncordon "$drained"

story "a replica on a lost node is replaced"
lost=$(replica_nodes | sed -n 2p) lost_at=$SECONDS
lose_node "$lost"
is_replaced() { two_are_ready && ! says "$lost" replica_nodes; }
wait_until "the replica is replaced" is_replaced
echo "       after $((SECONDS - lost_at)) s"
wait_until "the closed node is guarded" says "is being removed" late_pod
quietly kubectl lastcall doctor --wait=2m

story "doctor warns when the replicas share a node"
staying=$(replica_nodes | sed -n 1p)
spare=$(replica_nodes | sed -n 2p)
quietly kubectl drain "$spare" --force --timeout=120s
wait_until "doctor warns" says "every replica is on node $staying" kubectl lastcall doctor

# This comes last, because the deletion of a Node cannot be undone.
story "the deletion gate waits for a job that Karpenter's drain would leave behind"
quietly kubectl create -f - << END
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: nodeclaims.karpenter.sh}
spec:
  group: karpenter.sh
  scope: Cluster
  names: {kind: NodeClaim, plural: nodeclaims}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
END
cat > claim.yaml << END
apiVersion: karpenter.sh/v1
kind: NodeClaim
metadata: {name: claim, finalizers: [karpenter.sh/termination]}
END
set_claim() { kubectl patch nodeclaim claim --subresource=status --type=merge -p "{\"status\": {$1}}"; }
last_write() {
    set_claim "\"conditions\": [{\"type\": \"Drained\", \"status\": \"Unknown\",
        \"lastTransitionTime\": \"$(date -u +%FT%TZ)\"}]"
}
wait_until "there is a NodeClaim" kubectl create -f claim.yaml
quietly set_claim "\"nodeName\": \"$spare\""
quietly kubectl uncordon "$spare"
quietly run_pod left-behind 25 "\"nodeName\": \"$spare\", $tolerates_all" --annotations=karpenter.sh/do-not-disrupt=true
reaches left-behind Running
quietly kubectl patch node "$spare" --type=merge -p '{"metadata": {"finalizers": ["karpenter.sh/termination"]}}'
quietly kubectl delete --wait=false nodeclaim/claim "node/$spare"
quietly kubectl taint node "$spare" karpenter.sh/disrupted:NoSchedule
wait_until "the termination is held" says "runs a job" last_write
wait_until "the termination may go on" last_write
says Completed kubectl get pod left-behind || fail "it went on before the job had finished"

story "uninstall leaves no pod, and nothing that blocks one"
quietly helm uninstall lastcall --namespace lastcall
wait_until "a pod may go to the closed node" late_pod
no_pod_stays() { ! kubectl get pods -n lastcall --no-headers | grep -v Terminating; }
wait_until "lastcall's pods are going" no_pod_stays

story "passed"
