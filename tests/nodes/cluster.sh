# shellcheck shell=bash
# A control plane and three nodes, on a bridge that leads nowhere else.

export PATH=$KIT/bin:$KIT/debian/usr/bin:$KIT/debian/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin
libraries=$(echo "$KIT"/debian/usr/lib/*-linux-gnu)
export LD_LIBRARY_PATH=$libraries XTABLES_LIBDIR=$libraries/xtables
export STATE=$KIT/state HOME=$KIT/state KUBECONFIG=$KIT/state/kubeconfig GOGC=300
declare -A machine_of

# Usage: wait_until WHAT COMMAND...
wait_until() {
    local deadline=$((SECONDS + 180))
    until "${@:2}" > "$STATE/last" 2>&1; do
        [ "$SECONDS" -lt "$deadline" ] || fail "waited 180 s until $1: $(cat "$STATE/last")"
        sleep 0.5
    done
}

fail() {
    echo "failed: $*" >&2
    kubectl get nodes,pods,events -A -o wide > "$KIT/logs/objects.log" 2>&1 || true
    exit 1
}

daemon() { "${@:2}" > "$KIT/logs/$1.log" 2>&1 & }

# Gives a network namespace its routes to the pods of every node but its own.
route_to_pods() {
    for other in 1 2 3; do
        [ "$other" = "$1" ] || "${@:2}" ip route add "10.244.$other.0/24" via "10.99.0.1$other"
    done
}

start_control_plane() {
    mount -t tmpfs state "$STATE"
    mount -t tmpfs run /run
    cd "$STATE" || exit
    ip link set lo up
    ip link add bridge type bridge
    ip address add 10.99.0.1/24 dev bridge
    ip link set bridge up
    ip route add 10.96.0.0/16 dev bridge
    route_to_pods 0 env

    local key=(-newkey rsa:2048 -noenc -days 1) token
    openssl req -x509 "${key[@]}" -subj /CN=ca -keyout ca.key -out ca.crt 2> /dev/null
    openssl req -x509 "${key[@]}" -subj /CN=api -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:10.99.0.1,IP:10.96.0.1 2> /dev/null
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" > tokens
    {
        kubectl config set-cluster nodes --server=https://10.99.0.1:6443 --certificate-authority=ca.crt
        kubectl config set-credentials admin --token="$token"
        kubectl config set-context nodes --cluster=nodes --user=admin
        kubectl config use-context nodes
    } > /dev/null

    daemon etcd etcd --unsafe-no-fsync
    daemon kube-apiserver kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
        --advertise-address=10.99.0.1 --service-cluster-ip-range=10.96.0.0/16 \
        --tls-cert-file=api.crt --tls-private-key-file=api.key --token-auth-file=tokens \
        --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP \
        --service-account-issuer=https://10.99.0.1 --service-account-key-file=api.key \
        --service-account-signing-key-file=api.key
    wait_until "the API server is ready" kubectl get --raw /readyz
    local own=(--kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0)
    daemon kube-scheduler kube-scheduler "${own[@]}"
    daemon kube-controller-manager kube-controller-manager "${own[@]}" \
        --root-ca-file=ca.crt --service-account-private-key-file=api.key --flex-volume-plugin-dir=volumes
}

start_nodes() {
    for number in 1 2 3; do
        local name=node-$number
        local inside=(nsenter "--net=/run/netns/$name")
        ip netns add "$name"
        ip link add "$name" type veth peer name eth0 netns "$name"
        ip link set "$name" master bridge up
        "${inside[@]}" ip link set lo up
        "${inside[@]}" ip address add "10.99.0.1$number/24" dev eth0
        "${inside[@]}" ip link set eth0 up
        "${inside[@]}" ip route add default via 10.99.0.1
        route_to_pods "$number" "${inside[@]}"
        daemon "$name" "${inside[@]}" unshare --mount --uts --pid --fork --kill-child --mount-proc \
            bash "$KIT/node.sh" "$number"
        machine_of[$name]=$!
    done
    # The API server reaches lastcall through its Service.
    daemon kube-proxy bash "$KIT/proxy.sh" node-1
    wait_until "the nodes are ready" kubectl wait --for=condition=Ready --timeout=1s node/node-{1,2,3}
    wait_until "pods can be made" kubectl get serviceaccount default
}

lose_node() {
    disown "${machine_of[$1]}"
    kill -KILL "${machine_of[$1]}"
    ip link set "$1" down
}
