# shellcheck shell=bash
# kube-proxy, with everything off that would touch the real machine. Takes a node's name.

exec kube-proxy --kubeconfig="$KUBECONFIG" --hostname-override="$1" --proxy-mode=iptables \
    --cluster-cidr=10.244.0.0/16 --oom-score-adj=0 --iptables-localhost-nodeports=false \
    --conntrack-max-per-core=0 --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
