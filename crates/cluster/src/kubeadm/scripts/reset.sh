# Takes all of the cluster off the machine. The claim is removed last, so that a reset that is cut short is done again.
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
# A network plugin of the user's leaves its routes, interfaces and settings behind too.
# The pods' range of an adopted cluster may overlap the machine's own networks, so only Calico's protocols are matched.
for range in $pods; do
  case $range in *:*) family=-6 ;; *) family=-4 ;; esac
  for protocol in bird 80; do ip $family route flush root "$range" proto $protocol 2>/dev/null || true; done
  ip address flush dev tunl0 to "$range" 2>/dev/null || true
done
for link in cni0 orbiter-vxlan kube-ipvs0 cilium_host cilium_vxlan cilium_geneve cilium_wg0 flannel.1 flannel-v6.1 \
  vxlan.calico vxlan-v6.calico wireguard.cali; do
  ip link delete $link 2>/dev/null || true
done
rm -f /etc/cni/net.d/*calico* /etc/cni/net.d/*cilium* /etc/cni/net.d/*flannel*
chains='KUBE-|CNI-|ORBITER-PODS|ORBITER-VXLAN|CILIUM_|FLANNEL-|cali[-:]'
for tool in iptables ip6tables; do
  if rules=$($tool-save 2>/dev/null) && echo "$rules" | grep -qE "$chains"; then
    echo "$rules" | grep -vE "$chains" | $tool-restore
  fi
done
rm -f /etc/cni/net.d/10-orbiter.conflist /run/orbiter-discovery.conf /run/orbiter-egress /run/orbiter-egress.env \
  /etc/systemd/system/kubelet.service /etc/systemd/system/orbiter-pod-network.service
if [ -e $swap_drop_in ]; then
  swapon --all || true
  rm -f $swap_drop_in
fi
remove_runtime
rm -rf $programs
rmdir /opt/orbiter $kube /var/lib/kubelet /var/lib/etcd 2>/dev/null || true

if [ -e $state/before/containerd.toml ]; then
  cp -p $state/before/containerd.toml /etc/containerd/config.toml
else
  rm -f /etc/containerd/config.toml
fi
systemctl daemon-reload
if [ -e $state/before/containerd-enabled ]; then
  # A node that was detached and adopted again may have had no other containerd than Orbiter's.
  ! systemctl cat containerd >/dev/null 2>&1 || systemctl enable --quiet --now containerd
else
  systemctl disable --quiet containerd 2>/dev/null || true
fi
if [ -e $firewalld_policy ]; then
  rm -f $firewalld_policy
  reload_firewalld || true
fi
rm -f $state/member
find $state -mindepth 1 -maxdepth 1 ! -name claim ! -name before -exec rm -rf {} +
rm -f $state/claim
rm -rf $state
