# shellcheck shell=sh disable=SC2154
# Readies a machine as a person would who follows kubeadm's guide, with a kubelet package laid out like the official one.
# The programs are in /root, and $pause is the sandbox image.
cd /root || exit
units=package/usr/lib/systemd/system
mkdir -p package/DEBIAN package/usr/bin $units/kubelet.service.d package/etc/default
install -m 755 kubeadm kubelet package/usr/bin/
rm kubeadm kubelet
cat >package/DEBIAN/control <<END
Package: kubelet
Version: 1.33.4-1.1
Architecture: all
Maintainer: test <test@example.org>
Description: kubelet and kubeadm
END
cat >$units/kubelet.service <<END
[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=2
[Install]
WantedBy=multi-user.target
END
cat >$units/kubelet.service.d/10-kubeadm.conf <<'END'
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
  --kubeconfig=/etc/kubernetes/kubelet.conf --config=/var/lib/kubelet/config.yaml --max-open-files=7777 \
  $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
END
echo KUBELET_EXTRA_ARGS=--node-status-max-images=7 >package/etc/default/kubelet
dpkg-deb --build -Znone package kubelet.deb
dpkg --install kubelet.deb
rm -r package kubelet.deb

mkdir -p /opt/site
cp -r /usr/lib/cni /opt/site/cni
cat >/etc/containerd/config.toml <<END
# Written by hand.
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$pause"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "/opt/site/cni"
containerd.runtimes.runc = {runtime_type = "io.containerd.runc.v2", options = {SystemdCgroup = true, NoNewKeyring = true}}
END
sysctl -w net.ipv4.ip_forward=1
systemctl daemon-reload
systemctl enable --now containerd
systemctl enable kubelet

# A pod network that is not Orbiter's: a link for each pod, and a route to the other node.
mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/10-site.conflist <<END
{"cniVersion": "0.4.0", "name": "site", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "$own_pods", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
ip route add "$other_pods" via "$other"
