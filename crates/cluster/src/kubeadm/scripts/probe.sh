# Prints all that a cluster needs to know of a machine, as "key:value" lines. A file's key is its path.
state=/var/lib/orbiter/kubernetes
kube=/etc/kubernetes
PATH=/opt/orbiter/kubernetes/current:$PATH
newline='
'

# The last line. Without it, a probe that was cut short would read as a blank machine.
finish() {
  now=$(date +%s) && echo "clock:$now"
  exit
}

# find_line FILE START: sets $line to the first line that starts so. For a small file, this costs far less than a grep.
find_line() {
  [ -f "$1" ] || return 1
  while IFS= read -r line || [ -n "$line" ]; do
    case $line in "$2"*) return 0 ;; esac
  done <"$1"
  return 1
}

# certificates KEY FILE: prints the file's certificates, and never the key beside them.
certificates() {
  [ -f "$2" ] || return 0
  is_inside=
  while IFS= read -r line || [ -n "$line" ]; do
    case $line in *'BEGIN CERTIFICATE'*) is_inside=yes ;; esac
    [ -z "$is_inside" ] || printf '%s:%s\n' "$1" "$line"
    case $line in *'END CERTIFICATE'*) is_inside= ;; esac
  done <"$2"
}

grep -sH '' /proc/self/uid_map $state/claim $state/member $state/touched \
  /opt/orbiter/kubernetes/v*/delivered /opt/orbiter/kubernetes/v*/runtime
for list in /opt/orbiter/kubernetes/v*/images; do
  ! find_line "$list" registry.k8s.io/etcd: || echo "$list:$line"
done
if find_line /etc/machine-id '' && [ ${#line} = 32 ]; then
  case $line in *[!0-9a-f]*) ;; *) echo "/etc/machine-id:$line" ;; esac
fi
[ ! -d /sys/fs/cgroup/memory ] || echo cgroup-v1:yes
find_line /opt/orbiter/kubernetes/current/runtime 'containerd ' || line=$(containerd --version 2>/dev/null)
[ -z "$line" ] || echo "containerd:${line%%"$newline"*}"
! find_line /etc/systemd/system/containerd.service ExecStart=/opt/orbiter/ || echo own-runtime:yes
# With systemd-resolved, kubeadm gives pods the servers behind it.
resolvers=/run/systemd/resolve/resolv.conf
[ -e $resolvers ] || resolvers=/etc/resolv.conf
! find_line $resolvers nameserver || echo resolver:yes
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
if find_line /etc/ufw/ufw.conf ENABLED=yes && ! grep -sq '^DEFAULT_INPUT_POLICY=.*ACCEPT' /etc/default/ufw; then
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

if [ -d $state/inherited ]; then set --; else set -- /etc/containerd/config.toml; fi
grep -sH '' $state/phase $state/generation $state/version $state/unfinished $state/cluster.yaml $state/network.sh \
  $state/previous/attempt $state/inherited/* /etc/systemd/system/kubelet.service $kube/kubelet.d/50-orbiter.conf \
  /etc/cni/net.d/10-orbiter.conflist "$kube"/pki/*.crt "$kube"/pki/etcd/*.crt $kube/apiserver/hardening.json \
  $kube/apiserver/audit-policy.yaml $kube/apiserver/admission.yaml "$@"
certificates kubelet-certificate /var/lib/kubelet/pki/kubelet-client-current.pem
certificates serving-certificate /var/lib/kubelet/pki/kubelet-server-orbiter.pem
for path in "$kube"/manifests/*.yaml $kube/kubelet.conf "$kube"/pki/*.key "$kube"/pki/etcd/*.key $kube/pki/sa.pub \
  $kube/apiserver/encryption.json /opt/orbiter/kubernetes/current/* /opt/orbiter/kubernetes/current/cni/*; do
  [ ! -e "$path" ] || echo "present:$path"
done
if [ "$ROLE" = control-plane ]; then
  grep -sH client-certificate-data $kube/admin.conf $kube/controller-manager.conf $kube/scheduler.conf
  sed -n 's/^[ -]*image: */etcd-image:/p' $kube/manifests/etcd.yaml 2>/dev/null
  sed -nE "s,.*=($kube/apiserver/(audit-policy.yaml|admission.yaml|encryption.json))\$,api-server-file:\\1,p" \
    $kube/manifests/kube-apiserver.yaml 2>/dev/null
fi
# etcd makes its folders even when it then fails for want of data.
set -- /var/lib/etcd/member/wal/*.wal
[ ! -e "$1" ] || echo etcd-data:yes
ip -o address show to "$ADDRESS" 2>/dev/null | while read -r _ link _; do
  ! find_line "/sys/class/net/$link/mtu" '' || echo "mtu:$line"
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
# When its disk fills, the kubelet deletes images. containerd before 1.6.22 lets it delete the pinned ones too.
# This fails only if containerd does not answer.
{
  [ -S /run/containerd/containerd.sock ] || exit 1
  present=$(GOGC=off timeout 3 ctr --namespace k8s.io images list --quiet 2>/dev/null) || exit 1
  for list in /opt/orbiter/kubernetes/v*/images; do
    [ -f "$list" ] || continue
    folder=${list%/images}
    while read -r image; do
      case $newline$present$newline in *"$newline$image$newline"*) ;; *) echo "collected:${folder##*/}" && break ;; esac
    done <"$list"
  done
  exit 0
} &
images_check=$!

# Starting curl costs more than its requests, so one makes them all.
set -- --noproxy '*' --max-time 3 --insecure -w '\ncheck:%{url} %{http_code} %{exitcode}\n' \
  -o /dev/null http://127.0.0.1:10248/healthz
if [ "$ROLE" = control-plane ]; then
  # An older curl would load all of the system's CAs for each request, in spite of --insecure.
  [ ! -s $kube/pki/ca.crt ] || set -- "$@" --cacert $kube/pki/ca.crt
  set -- "$@" -o /dev/null http://localhost:2381/health -o /dev/null "https://$URL_HOST:$API_PORT/readyz" \
    -o /dev/null https://127.0.0.1:10257/healthz -o /dev/null https://127.0.0.1:10259/healthz
  # Some versions of curl make no request at all if a file is missing. A linearizable list is never out of date.
  etcd=$kube/pki/etcd
  if [ -f $etcd/ca.crt ] && [ -f $etcd/healthcheck-client.crt ] && [ -f $etcd/healthcheck-client.key ]; then
    set -- "$@" --next --noproxy '*' --max-time 3 --cacert $etcd/ca.crt --cert $etcd/healthcheck-client.crt \
      --key $etcd/healthcheck-client.key -d '{"linearizable": true}' https://localhost:2379/v3/cluster/member/list
  fi
fi
answers=$(curl -q -s --parallel --parallel-immediate "$@" 2>/dev/null)
wait $rules_check
wait $images_check
containerd_status=$?

all_answer=yes members='' IFS=$newline
set -f
for line in $answers; do
  case $line in
  check:*' 200 0') echo "$line" ;;
  check:*) echo "$line" && all_answer= ;;
  '{'*) members=$line ;;
  esac
done
set +f
unset IFS
case $answers in *':2381/health 200'*) printf 'etcd:%s\n' "$members" ;; esac
if [ -z "$all_answer" ]; then
  grep -sH '' $state/logs-before
  for log in /var/log/pods/kube-system_*/*/*.log; do echo "log:$log"; done
fi
# A program that answers is running, so systemd is asked only if one does not.
case $containerd_status$answers in 0*':10248/healthz 200 0'*) finish ;; esac
echo "kubelet-restarts:$(systemctl show --property NRestarts --value kubelet)"
# A unit that is "activating" is being restarted by systemd already, and one that waits for the boot needs no help.
case $(systemctl is-active containerd kubelet) in
*inactive* | *failed*)
  case $(systemctl is-system-running) in running | degraded) echo stopped:yes ;; esac
  ;;
esac
finish
