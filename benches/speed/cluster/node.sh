# shellcheck shell=sh disable=SC2154
# The least that kubeadm needs on a local machine, once the runtime is in /usr/local/bin.
# $pause is the sandbox image, and $number is the machine's place in $addresses, which picks its pods' range.
cat >/etc/systemd/system/kubelet.service <<'END'
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/local/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
  --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS
Restart=always
[Install]
WantedBy=multi-user.target
END
cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$pause"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "/usr/local/bin/cni"
containerd.runtimes.runc = {runtime_type = "io.containerd.runc.v2", options = {SystemdCgroup = true, NoNewKeyring = true}}
END
mkdir -p /etc/cni/net.d /etc/systemd/system/containerd.service.d
printf '[Service]\nExecStart=\nExecStart=/usr/local/bin/containerd\n' >/etc/systemd/system/containerd.service.d/plain.conf
cat >/etc/cni/net.d/10-plain.conflist <<END
{"cniVersion": "0.4.0", "name": "plain", "plugins": [
  {"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.32.$number.0/24"}}]}
END
other=0
for address in $addresses; do
  [ $other = "$number" ] || ip route add 10.32.$other.0/24 via "$address"
  other=$((other + 1))
done
sysctl -w net.ipv4.ip_forward=1
systemctl enable kubelet
systemctl enable --now containerd
