# Takes all of the cluster off the machine. The claim goes last, so that a reset that is cut short is done again.
[ -e $state/claim ] || exit 0
require_claim
[ ! -e $state/member ] || echo leaving | put $state/phase
wipe
drop_inheritance

if systemctl start containerd 2>/dev/null; then
  k8s_ctr images list --quiet | xargs -r ctr --namespace k8s.io images remove --sync >/dev/null 2>&1 || true
  systemctl stop containerd
fi
systemctl disable --quiet orbiter-pod-network 2>/dev/null || true
for family in -4 -6; do ip $family route flush proto 111 2>/dev/null || true; done
[ ! -e /etc/cni/net.d/10-orbiter.conflist ] || ip link delete cni0 2>/dev/null || true
for tool in iptables ip6tables; do
  if rules=$($tool-save 2>/dev/null) && echo "$rules" | grep -qE 'KUBE-|CNI-|ORBITER-PODS'; then
    echo "$rules" | grep -vE 'KUBE-|CNI-|ORBITER-PODS' | $tool-restore
  fi
done
rm -f /etc/cni/net.d/10-orbiter.conflist /run/orbiter-discovery.conf \
  /etc/systemd/system/kubelet.service /etc/systemd/system/orbiter-pod-network.service
rm -rf $programs
rmdir /opt/orbiter $kube /var/lib/kubelet /var/lib/etcd 2>/dev/null || true

if [ -e $state/before/containerd.toml ]; then
  cp -p $state/before/containerd.toml /etc/containerd/config.toml
else
  rm -f /etc/containerd/config.toml
fi
systemctl daemon-reload
if [ -e $state/before/containerd-enabled ]; then
  systemctl start containerd
else
  systemctl disable --quiet containerd 2>/dev/null || true
fi
rm -f $state/member
find $state -mindepth 1 -maxdepth 1 ! -name claim ! -name before -exec rm -rf {} +
rm -f $state/claim
rm -rf $state
