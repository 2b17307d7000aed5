# shellcheck shell=bash
# upgrade.sh NAME=ADDRESS...: the commands of Kubernetes' guide "Upgrading kubeadm clusters", to $VERSION. It follows
# lib.sh. The first three nodes are the control planes. Files go to all nodes at once, ahead of the first command.
current=/opt/orbiter/kubernetes/current
# This CoreDNS is older than kubeadm knows, and the machines have no kernel of their own.
flags="--patches /root/new/patches --ignore-preflight-errors SystemVerification,CoreDNSUnsupportedPlugins,CoreDNSMigration"

is_back() {
  local status='{.status.nodeInfo.kubeletVersion} {.status.conditions[?(@.type=="Ready")].status}'
  [[ $(kubectl get node "$1" --request-timeout=10s -o "jsonpath=$status") == "v$VERSION"*" True" ]]
}

jobs=() index=0
for node; do
  if ((index < 3)); then role=control-plane; else role=worker; fi
  { unpack "${node#*=}" settings /root/new && send "${node#*=}" $role /root/new; } &
  jobs+=($!) index=$((index + 1))
done
all_succeed "${jobs[@]}"
note "the files are sent"

# Without --force, kubeadm asks for a confirmation.
verb="apply v$VERSION --force"
for node; do
  name=${node%=*} address=${node#*=}
  on "$address" "PATH=$current:\$PATH /root/new/kubeadm upgrade $verb $flags"
  verb=node
  eventually kubectl drain "$name" --ignore-daemonsets --timeout=1m
  on "$address" "mv /root/new/kubeadm /root/new/kubelet $current/ && systemctl daemon-reload && systemctl restart kubelet"
  eventually is_back "$name"
  eventually kubectl uncordon "$name"
  note "$name is done"
done
eventually kubectl -n kube-system rollout status daemonset/kube-proxy --timeout=2m
eventually pods_are_ready $((3 * 4 + 2 + $#))
