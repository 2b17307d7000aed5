# Stops a control plane from before a restore, so that neither a reboot nor a repair starts it again.
require_claim
systemctl disable --quiet --now kubelet 2>/dev/null || ! systemctl is-active --quiet kubelet || fail "cannot stop the kubelet"
set -- kube-controller-manager kube-scheduler kube-apiserver etcd
for pod in "$@"; do rm -f "$kube/manifests/$pod.yaml"; done
if systemctl start containerd 2>/dev/null; then
  stop_containers "$@"
  left=$(running "$@")
else
  left=$(grep -shxE 'etcd|kube-apiserver' /proc/[0-9]*/comm || true)
fi
[ -z "$left" ] || fail "the old control plane does not end; reboot the machine"
# It holds all that was written since the backup. A restore that is run again must not replace the first copy.
if grep -sqx joined $state/phase && [ -d /var/lib/etcd/member/wal ]; then
  # shellcheck source=/dev/null
  . $state/member
  copy=$state/etcd-before-restore/${RESTORE:-first}
  mkdir -p "${copy%/*}"
  rm -rf "$copy.part"
  cp -a /var/lib/etcd/member "$copy.part"
  find "$copy.part" -exec sync -d {} +
  [ -e "$copy" ] || mv "$copy.part" "$copy"
  rm -rf "$copy.part" /var/lib/etcd/member
fi
echo leaving | put $state/phase
