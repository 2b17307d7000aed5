# Prints all that a cluster needs to know of a machine, as "key:value" lines. A file's key is its path.
state=/var/lib/orbiter/kubernetes
kube=/etc/kubernetes
PATH=/opt/orbiter/kubernetes/current:$PATH

# The last line. Without it, a probe that was cut short would read as a blank machine.
finish() {
  now=$(date +%s) && echo "clock:$now"
  exit
}

grep -sH '' /proc/self/uid_map $state/claim $state/member $state/touched \
  /opt/orbiter/kubernetes/v*/delivered /opt/orbiter/kubernetes/v*/runtime
grep -sH '^registry.k8s.io/etcd:' /opt/orbiter/kubernetes/v*/images
grep -sHxE '[0-9a-f]{32}' /etc/machine-id
[ ! -d /sys/fs/cgroup/memory ] || echo cgroup-v1:yes
{ grep -s '^containerd ' /opt/orbiter/kubernetes/current/runtime || containerd --version 2>/dev/null; } | sed 's/^/containerd:/'
! grep -sq ^ExecStart=/opt/orbiter/ /etc/systemd/system/containerd.service || echo own-runtime:yes
# With systemd-resolved, kubeadm gives pods the servers behind it.
resolvers=/run/systemd/resolve/resolv.conf
[ -e $resolvers ] || resolvers=/etc/resolv.conf
! grep -sq ^nameserver $resolvers || echo resolver:yes
[ ! -d /etc/NetworkManager/conf.d ] || echo network-manager:yes
[ ! -e $state/member ] || echo member:yes
while read -r name size _; do [ "$name" != MemTotal: ] || { echo "memory-kib:$size" && break; }; done </proc/meminfo

if [ ! -e $state/claim ]; then
  for path in $kube/kubelet.conf "$kube"/manifests/*.yaml $kube/pki/ca.crt /var/lib/etcd/member /var/lib/rancher \
    /etc/systemd/system/kubelet.service /usr/lib/systemd/system/kubelet.service; do
    [ ! -e "$path" ] || echo "foreign:$path"
  done
  grep -sh ' 0A ' /proc/net/tcp /proc/net/tcp6 | while read -r _ listener _; do echo "port:${listener#*:}"; done
  # shellcheck disable=SC2016
  dpkg-query --show --showformat '${db:Status-Status} ${Package}\n' containerd.io moby-containerd docker.io 2>/dev/null |
    sed -n 's/^installed /docker:/p'
  if [ -e /etc/redhat-release ]; then
    ! rpm --query --quiet containerd.io || echo docker:containerd.io
    for module in br_netfilter nft_compat xt_conntrack; do
      [ -d /sys/module/$module ] || modprobe --dry-run --quiet $module || echo no-module:$module
    done
  fi
  echo "cpus:$(nproc)"
  store=/var/lib/containerd
  [ -d $store ] || store=/var/lib
  df -Pk $store 2>/dev/null | tail -n 1 | while read -r _ _ _ free _; do echo "free-kib:$free"; done
fi
if grep -sqx ENABLED=yes /etc/ufw/ufw.conf && ! grep -sq '^DEFAULT_INPUT_POLICY=.*ACCEPT' /etc/default/ufw; then
  echo ufw:on
  sed -n 's/^### tuple ###/ufw:/p' /etc/ufw/user.rules /etc/ufw/user6.rules 2>/dev/null
fi
if command -v firewall-cmd >/dev/null && zone=$(timeout 5 firewall-cmd --list-all 2>/dev/null); then
  # The default zone counts, whether or not an interface is bound to it.
  { echo "active $zone" && timeout 5 firewall-cmd --list-all-zones; } | sed 's/^/firewalld:/'
fi
if [ ! -e $state/member ]; then
  ip -o address show scope global 2>/dev/null | sed 's/^/address:/'
  # With forwarding on, the kernel ignores router advertisements unless it is told not to.
  ip -6 route show default proto ra 2>/dev/null | sed -n 's/.* dev \([^ ]*\).*/\1/p' | while read -r link; do
    ! grep -sqx 1 "/proc/sys/net/ipv6/conf/$link/accept_ra" || echo "advertised:$link"
  done
  finish
fi
! egress_is_stale || echo stale-egress:yes
if [ -s $state/egress ] || [ -s $state/previous$state/egress ]; then echo egress:yes; fi
# shellcheck source=/dev/null
. $state/member

grep -sH '' $state/phase $state/generation $state/version $state/unfinished $state/cluster.yaml $state/network.sh \
  $state/previous/attempt $state/inherited/* /etc/systemd/system/kubelet.service $kube/kubelet.d/50-orbiter.conf \
  /etc/cni/net.d/10-orbiter.conflist "$kube"/pki/*.crt "$kube"/pki/etcd/*.crt $kube/apiserver/hardening.json \
  $kube/apiserver/audit-policy.yaml $kube/apiserver/admission.yaml
[ -d $state/inherited ] || grep -sH '' /etc/containerd/config.toml
grep -sH client-certificate-data $kube/admin.conf $kube/controller-manager.conf $kube/scheduler.conf
sed -n '/BEGIN CERTIFICATE/,/END CERTIFICATE/s/^/kubelet-certificate:/p' \
  /var/lib/kubelet/pki/kubelet-client-current.pem 2>/dev/null
sed -n '/BEGIN CERTIFICATE/,/END CERTIFICATE/s/^/serving-certificate:/p' \
  /var/lib/kubelet/pki/kubelet-server-orbiter.pem 2>/dev/null
for path in "$kube"/manifests/*.yaml $kube/kubelet.conf "$kube"/pki/*.key "$kube"/pki/etcd/*.key $kube/pki/sa.pub \
  $kube/apiserver/encryption.json /opt/orbiter/kubernetes/current/* /opt/orbiter/kubernetes/current/cni/*; do
  [ ! -e "$path" ] || echo "present:$path"
done
sed -n 's/^[ -]*image: */etcd-image:/p' $kube/manifests/etcd.yaml 2>/dev/null
[ "$ROLE" = worker ] || sed -nE \
  "s,.*=($kube/apiserver/(audit-policy.yaml|admission.yaml|encryption.json))\$,api-server-file:\\1,p" \
  $kube/manifests/kube-apiserver.yaml 2>/dev/null
# etcd makes its folders even when it then fails for want of data.
set -- /var/lib/etcd/member/wal/*.wal
[ ! -e "$1" ] || echo etcd-data:yes
ip -o address show to "$ADDRESS" 2>/dev/null | while read -r _ link _; do
  ip -o link show dev "$link" | sed -n 's/.* mtu \([0-9]*\) .*/mtu:\1/p'
done
[ ! -d /etc/firewalld ] || [ -e /etc/firewalld/policies/orbiter-pods.xml ] || echo no-firewalld-policy:yes

# The slow checks run side by side. They print with one `echo` for each line, so that no lines mix.
{
  # A restart of nftables.service flushes all rules, and leaves the routes. Another status says nothing about the rule.
  if [ -e $state/network.sh ]; then
    case $ADDRESS in *:*) filter=ip6tables ;; *) filter=iptables ;; esac
    $filter --wait 2 -t nat -C POSTROUTING -j ORBITER-PODS 2>/dev/null || case $? in 1 | 2) echo no-pod-rules:yes ;; esac
  fi
  empty_endpoint_chains | while read -r chain; do echo "empty-chain:$chain"; done
  ip route show table all proto 111 2>/dev/null | while read -r range _; do echo "route:$range"; done
} &
rules_check=$!
{
  # A unit that is "activating" is being restarted by systemd already, and one that waits for the boot needs no help.
  units=$(systemctl is-active containerd kubelet)
  case $units in
  *inactive* | *failed*)
    case $(systemctl is-system-running) in running | degraded) echo stopped:yes ;; esac
    ;;
  esac
  # When its disk fills, the kubelet deletes images. containerd before 1.6.22 lets it delete the pinned ones too.
  case $units in active*)
    if present=$(timeout 3 ctr --namespace k8s.io images list --quiet 2>/dev/null); then
      for list in /opt/orbiter/kubernetes/v*/images; do
        folder=${list%/images}
        if echo "$present" | grep -sqvxFf - "$list"; then echo "collected:${folder##*/}"; fi
      done
    fi
    ;;
  esac
} &
units_check=$!

check() { curl -q -s --noproxy '*' --max-time 3 "$@"; }
set -- -o /dev/null http://127.0.0.1:10248/healthz
if [ "$ROLE" = control-plane ]; then
  set -- "$@" -o /dev/null http://localhost:2381/health -o /dev/null "https://$URL_HOST:$API_PORT/readyz" \
    -o /dev/null https://127.0.0.1:10257/healthz -o /dev/null https://127.0.0.1:10259/healthz
fi
answers=$(check --parallel --parallel-immediate --insecure -w 'check:%{url} %{http_code} %{exitcode}\n' "$@" 2>/dev/null)
wait $rules_check $units_check
echo "$answers"
if echo "$answers" | grep -qv ' 200 0$'; then
  grep -sH '' $state/logs-before
  echo "kubelet-restarts:$(systemctl show --property NRestarts --value kubelet)"
  for log in /var/log/pods/kube-system_*/*/*.log; do echo "log:$log"; done
fi
case $answers in *':2381/health 200'*)
  echo "etcd:$(check --cacert $kube/pki/etcd/ca.crt --cert $kube/pki/etcd/healthcheck-client.crt \
    --key $kube/pki/etcd/healthcheck-client.key -d '{}' https://localhost:2379/v3/cluster/member/list)"
  ;;
esac
finish
