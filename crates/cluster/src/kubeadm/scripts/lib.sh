# Goes ahead of every script that changes a machine.
state=/var/lib/orbiter/kubernetes
programs=/opt/orbiter/kubernetes
kube=/etc/kubernetes
PATH=$programs/current:$PATH:/usr/sbin:/sbin
umask 022
leaves="apiserver apiserver-kubelet-client apiserver-etcd-client front-proxy-client etcd/server etcd/peer etcd/healthcheck-client"
api_server_files="audit-policy.yaml admission.yaml encryption.json"

fail() {
  echo "$*" >&2
  exit 1
}

# refuse check|containerd|kubelet TEXT: the settings are to blame. The status tells Orbiter whose log says why.
refuse() {
  echo "$2" >&2
  case $1 in containerd) exit 66 ;; kubelet) exit 67 ;; *) exit 65 ;; esac
}

# put PATH: replaces the file with standard input, all at once.
put() {
  mkdir -p "${1%/*}"
  cat >"${1%/*}/.orbiter-new"
  sync -d "${1%/*}/.orbiter-new"
  mv -f "${1%/*}/.orbiter-new" "$1"
}

# Unpacks the files on standard input into $sent, which is in memory because some are keys.
receive() {
  sent=$(mktemp -d /run/orbiter-kubernetes.XXXXXX)
  trap 'rm -rf "$sent"; [ ! -d $state ] || date +%s >$state/touched' EXIT
  tar -xm --no-same-owner -C "$sent"
  chmod 700 "$sent"
  # kubeadm takes no --patches beside --config. The document that has this key comes first in each file.
  for file in "$sent/kubeadm.yaml" "$sent/first-start.yaml" "$sent/join.yaml"; do
    [ ! -d "$sent/patches" ] || [ ! -e "$file" ] || sed -i "1i patches: {directory: $sent/patches}" "$file"
  done
  keep_containerd
}

# forget_artifact NAME: removes each id that names this program or image, as another is about to take its place.
forget_artifact() { grep -slxF "$1" "$programs"/ids/* | while read -r stale; do rm -f "$stale"; done; }

require_claim() {
  grep -sqxF "CLUSTER=$cluster" $state/claim || fail "the machine is not claimed by the cluster $cluster; run again"
}

# Shows the end of the output if the command fails. kubeadm buries its cause under advice.
quietly() {
  said=$("$@" 2>&1) && return
  printf '%s\n' "$said" | grep -iE 'error|fail|unknown|invalid' | tail -n 5 >&2
  fail "$1 $2 failed; see journalctl -u kubelet and /var/log/pods on the machine"
}

firewalld_policy=/etc/firewalld/policies/orbiter-pods.xml

reload_firewalld() { ! systemctl is-active --quiet firewalld || firewall-cmd --quiet --reload; }

has_etcd_data() { ls /var/lib/etcd/member/wal/*.wal >/dev/null 2>&1; }

# answers URL [SECONDS]: whether it does within that time, or half a minute.
answers() { curl -q -sf --noproxy '*' -o /dev/null --retry "${2:-30}" --retry-delay 1 --max-time 5 --retry-all-errors "$1"; }

# The kubelet numbers a container's logs by its restarts, so the probe can tell a crash loop from this list.
list_container_logs() { ls -d /var/log/pods/kube-system_*/*/*.log 2>/dev/null || true; }

k8s_ctr() { ctr --namespace k8s.io "$@"; }

# running NAME...: the ids of the running containers of those names in kube-system.
running() {
  # A container is listed if any of the filters matches it.
  for name; do
    shift
    set -- "$@" "labels.\"io.kubernetes.container.name\"==$name,labels.\"io.kubernetes.pod.namespace\"==kube-system"
  done
  with_task "$(k8s_ctr containers list --quiet "$@")"
}

# with_task IDS: those of the containers that have a task.
with_task() {
  tasks=$(k8s_ctr tasks list --quiet)
  for id in $1; do
    case $tasks in *"$id"*) echo "$id" ;; esac
  done
}

seconds_up() { read -r uptime </proc/uptime && echo "${uptime%%.*}"; }

# stop_containers NAME...: gives them five seconds to end by themselves. The kubelet must be stopped.
# An API server with open watches takes all of that time, which a count of tries would stretch on a busy machine.
stop_containers() {
  for stage in TERM:5 KILL:20; do
    ids=$(running "$@") || true
    # A second TERM would cut a graceful shutdown short.
    for id in $ids; do k8s_ctr tasks kill --signal ${stage%:*} "$id" 2>/dev/null || true; done
    latest=$(($(seconds_up) + ${stage#*:}))
    while [ -n "$ids" ] && [ "$(seconds_up)" -le $latest ]; do
      sleep 0.3
      ids=$(with_task "$ids") || true
    done
  done
}

# A node without a copy has taken no proxy and no CAs from Orbiter.
print_egress() { [ ! -e $state/egress ] || cat $state/egress; }

# Copies the host's proxy and CAs for containerd, if the step brings that change or the node has no copy.
# If those have failed, a node that joins is sent the copy of a member.
take_egress() {
  [ ! -e "$sent/last-good-egress" ] || (umask 077 && put $state/egress <"$sent/last-good-egress")
  [ -e "$sent/new-egress" ] || [ ! -e $state/egress ] || return 0
  ! egress_is_stale || echo containerd | put $state/unfinished
  (umask 077 && egress_now | put $state/egress)
}

# Installs the settings of containerd and the kubelet that were sent, and makes $version the current one.
install_node() {
  [ -e "$programs/v$version/delivered" ] || fail "Kubernetes $version is not on the machine; run again"
  # Only a machine with a kernel of its own can load modules. Loading br_netfilter also switches its sysctls on.
  if grep -q 4294967295 /proc/self/uid_map; then
    [ -e /proc/sys/net/bridge/bridge-nf-call-iptables ] || modprobe br_netfilter
    grep -qw overlay /proc/filesystems || modprobe overlay
  fi
  if ! cmp -s "$sent/containerd.toml" /etc/containerd/config.toml; then
    echo containerd | put $state/unfinished
    # containerd starts even if its plugin for Kubernetes does not. Only the kubelet shows that.
    : | put $state/kubelet-unconfirmed
    put /etc/containerd/config.toml <"$sent/containerd.toml"
  fi
  take_egress
  if ! runs_runtime; then
    echo containerd | put $state/unfinished
    [ ! -e $state/version ] || : | put $state/kubelet-unconfirmed
  fi
  install_runtime
  keep_swap_off
  take_kubelet_over
  put /etc/systemd/system/kubelet.service <"$sent/kubelet.service"
  if [ -e $kube/kubelet.d/50-orbiter.conf ] && ! cmp -s "$sent/kubelet.yaml" $kube/kubelet.d/50-orbiter.conf; then
    : | put $state/kubelet-unconfirmed
  fi
  put $kube/kubelet.d/50-orbiter.conf <"$sent/kubelet.yaml"
  install_serving_certificate
  mkdir -p $kube/manifests /etc/cni/net.d
  ln -sfn "v$version" $programs/current
  echo "$version" | put $state/version
  systemctl daemon-reload
  systemctl enable --quiet containerd kubelet
  if grep -sq containerd $state/unfinished; then action=restart; else action=start; fi
  systemctl $action containerd || refuse containerd "containerd does not start with the new settings"
}

# The kubelet answers its health check before it has read all of its settings, so one answer proves nothing.
kubelet_stays_up() {
  in_a_row=0
  for _ in $(seq 40); do
    if answers http://127.0.0.1:10248/healthz 0; then in_a_row=$((in_a_row + 1)); else in_a_row=0; fi
    [ $in_a_row -lt 4 ] || return 0
    [ "$(systemctl show --property NRestarts --value kubelet)" -lt 4 ] || return 1
    sleep 1
  done
  return 1
}

confirm_kubelet() {
  [ ! -e $state/kubelet-unconfirmed ] || kubelet_stays_up ||
    refuse kubelet "the kubelet does not start with the new settings"
  rm -f $state/kubelet-unconfirmed
}

# Replaces the CAs and the service-account key if a rotation has gone on since the machine's last update.
replace_old_keys() {
  [ "$(cat $state/generation 2>/dev/null || echo 0)" != "$(cat "$sent/generation")" ] || return 0
  rm -f $kube/pki/cross-certificate.pem $kube/pki/orbiter-signer-*.pem
  (cd "$sent/pki" && find . -type f) | while read -r file; do
    mkdir -p "$(dirname "$kube/pki/$file")"
    (umask 077 && put "$kube/pki/$file" <"$sent/pki/$file")
  done
}

# During a rotation, a client that knows only the old CA verifies the API server by way of the cross certificate.
chain_serving_certificate() {
  [ -e "$sent/pki/cross-certificate.pem" ] && [ "$(grep -c 'BEGIN CERTIFICATE' $kube/pki/apiserver.crt)" = 1 ] || return 0
  cat $kube/pki/apiserver.crt "$sent/pki/cross-certificate.pem" >"$sent/chain"
  (umask 077 && put $kube/pki/apiserver.crt <"$sent/chain")
}

# Installs the CAs and the service-account key. One that is there already must be the same.
install_keys() {
  (cd "$sent/pki" && find . -type f) | while read -r file; do
    if [ -e "$kube/pki/$file" ]; then
      cmp -s "$sent/pki/$file" "$kube/pki/$file" || fail "$kube/pki/$file is not the stored one; move it away"
    else
      mkdir -p $kube/pki/etcd
      (umask 077 && put "$kube/pki/$file" <"$sent/pki/$file")
    fi
  done
}

# install_api_server_file NAME: from those that were sent, if it is among them.
install_api_server_file() {
  [ ! -e "$sent/apiserver/$1" ] || (umask 077 && put "$kube/apiserver/$1" <"$sent/apiserver/$1")
}

# The API server reads these files only when it starts.
install_api_server_files() {
  for file in $api_server_files hardening.json; do install_api_server_file "$file"; done
}

install_serving_certificate() {
  serving=/var/lib/kubelet/pki/kubelet-server-orbiter.pem
  grep -sqF $serving $kube/kubelet.d/50-orbiter.conf || return 0
  mkdir -p ${serving%/*}
  (umask 077 && put $serving <"$sent/kubelet-server.pem")
}

# Gives the kubelet the credentials that were sent, if any. It rotates them by itself from then on.
install_kubelet_credentials() {
  [ -e "$sent/kubelet.pem" ] || return 0
  (
    umask 077
    put /var/lib/kubelet/pki/kubelet-client-orbiter.pem <"$sent/kubelet.pem"
    put $kube/kubelet.conf <"$sent/kubelet.conf"
  )
  ln -sfn /var/lib/kubelet/pki/kubelet-client-orbiter.pem /var/lib/kubelet/pki/kubelet-client-current.pem
}

# Makes the certificates and kubeconfigs of a control plane that are missing.
complete_credentials() {
  for file in $leaves; do
    [ -s $kube/pki/$file.crt ] && [ -s $kube/pki/$file.key ] && continue
    rm -f $kube/pki/$file.crt $kube/pki/$file.key
    quietly kubeadm init phase certs "$(echo $file | tr / -)" --config "$sent/kubeadm.yaml"
  done
  chain_serving_certificate
  for user in admin controller-manager scheduler; do
    [ -s $kube/$user.conf ] || quietly kubeadm init phase kubeconfig $user --config "$sent/kubeadm.yaml"
  done
}

# Ends every pod and deletes all that kubeadm and the kubelet made. Programs and images stay.
wipe() {
  systemctl disable --quiet --now kubelet 2>/dev/null || true
  if systemctl start containerd 2>/dev/null; then
    # A call about a task whose shim is stuck never returns. Stopping the slice below ends what is left.
    briefly() { timeout 5 ctr --namespace k8s.io "$@" 2>/dev/null || true; }
    containers=$(briefly containers list --quiet)
    for id in $containers; do briefly tasks kill --all --signal KILL "$id"; done
    for id in $containers; do
      briefly tasks delete --force "$id" >/dev/null
      briefly containers delete "$id"
    done
    systemctl stop containerd
  fi
  systemctl stop kubepods.slice 2>/dev/null || true
  # kube-proxy empties the chain of an endpoint that is gone, and a later kube-proxy would leave that chain empty.
  for family in ip ip6; do nft delete table $family kube-proxy 2>/dev/null || true; done
  # A volume that stays mounted would lose its data below.
  mounts() { grep -oE ' (/var/lib/kubelet/|/run/netns/cni-|/run/containerd/[^ ]*(k8s.io|grpc.v1.cri)/)[^ ]*' /proc/mounts; }
  mounts | sort -r | while read -r path; do umount "$path" 2>/dev/null || umount --lazy "$path" || true; done
  [ -z "$(mounts)" ] || fail "cannot unmount$(mounts | head -n 1); unmount it by hand"
  # The registries' logins are a managed file of the host.
  for folder in $kube /var/lib/kubelet /var/lib/etcd; do
    [ ! -d $folder ] || find $folder -xdev -mindepth 1 -name lost+found -o -path /var/lib/kubelet/config.json -o -delete
  done
  rm -rf /run/netns/cni-* /var/log/pods /var/log/containers /run/orbiter-ipam /var/lib/cni/results
  rm -rf $state/generation $state/cluster.yaml $state/unfinished $state/kubelet-unconfirmed $state/logs-before $state/previous
}

# Starts an init or a join from a clean slate, whatever an earlier attempt left.
begin_membership() {
  require_claim
  ! grep -sqx joined $state/phase || fail "the machine is a member already; run again"
  [ ! -e $state/member ] || wipe
  echo joining | put $state/phase
  put $state/member <"$sent/member"
  echo containerd | put $state/unfinished
  rm -f $state/egress
  install_node
  install_api_server_files
}

finish_membership() {
  [ ! -e "$sent/cluster.yaml" ] || put $state/cluster.yaml <"$sent/cluster.yaml"
  chmod 600 /etc/systemd/system/kubelet.service /var/lib/kubelet/config.yaml $kube/kubelet.d/50-orbiter.conf
  # A power cut must not leave a member whose keys never reached the disk.
  find $kube /var/lib/kubelet/pki /var/lib/kubelet/config.yaml -type f -exec sync -d {} +
  list_container_logs | put $state/logs-before
  put $state/generation <"$sent/generation"
  echo joined | put $state/phase
  rm -f $state/unfinished $state/kubelet-unconfirmed
}
