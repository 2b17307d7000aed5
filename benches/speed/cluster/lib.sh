# shellcheck shell=bash
# Goes ahead of plain.sh and upgrade.sh. The current folder has ssh_config, programs/, runtime/, settings/, and the
# images in control-plane/ and worker/.
set -euo pipefail
export KUBECONFIG=kubeconfig

on() { ssh -F ssh_config "$@"; }

note() { echo "$SECONDS s: $*" >&2; }

all_succeed() {
  for job; do wait "$job"; done
}

# eventually COMMAND...: for two minutes, as an API server may be restarting or an object may be yet to come.
eventually() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < deadline)) || { note "gave up on: $*" && return 1; }
    sleep 0.5
  done
}

# unpack ADDRESS FOLDER TARGET
unpack() { tar -chf - -C "$2" . | on "$1" "mkdir -p $3 && tar -xm --no-same-owner -C $3"; }

# send ADDRESS ROLE TARGET: the programs into the folder TARGET, and the images, all at once.
send() {
  local jobs=() image
  { unpack "$1" programs "$3" && on "$1" "chmod 755 $3/kubeadm $3/kubelet"; } &
  jobs+=($!)
  for image in "$2"/*; do
    on "$1" "PATH=/opt/orbiter/kubernetes/current:\$PATH ctr --namespace k8s.io images import -" <"$image" &
    jobs+=($!)
  done
  all_succeed "${jobs[@]}"
}

# pods_are_ready COUNT: kube-system has so many pods, and all are Ready. One that is ending counts too.
pods_are_ready() {
  local pods
  pods=$(kubectl -n kube-system get pods --no-headers --request-timeout=10s) &&
    [ "$(wc -l <<<"$pods")" = "$1" ] && ! grep -qvE ' 1/1 +Running ' <<<"$pods"
}
