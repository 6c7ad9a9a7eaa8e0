# shellcheck shell=bash
# One machine: containerd, kube-proxy and a kubelet. Takes the node's number.
set -euo pipefail
: "${KIT:?run this through make test-nodes}"
name=node-$1

hostname "$name"
for directory in /run /var/lib /var/log; do mount -t tmpfs "$name" "$directory"; done
mount --make-rshared /
# This one belongs to the node's own network namespace.
echo 1 > /proc/sys/net/ipv4/ip_forward
mkdir /run/cni
cat > /run/cni/pods.conflist << END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam":
  {"type": "host-local", "subnet": "10.244.$1.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat > /run/containerd.toml << END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "shell:1"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$KIT/debian/usr/lib/cni"
conf_dir = "/run/cni"
END
cat > /run/kubelet.yaml << END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
resolvConf: ""
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
volumePluginDir: /var/lib/volumes
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
END

containerd --config /run/containerd.toml &
until ctr version > /dev/null 2>&1; do
    kill -0 $!
    sleep 0.2
done
for image in "$KIT"/images/*.tar; do ctr -n k8s.io images import --snapshotter native "$image"; done
bash "$KIT/proxy.sh" "$name" &
kubelet --config=/run/kubelet.yaml --kubeconfig="$KUBECONFIG" --node-ip="10.99.0.1$1" &
wait
