# shellcheck shell=bash
# plain.sh CONTROL_PLANE WORKER...: a cluster by kubeadm alone, with all in parallel that can be. It follows lib.sh.
first=$1 addresses=$* count=$#

# prepare ADDRESS ROLE NUMBER
prepare() {
  unpack "$1" runtime /usr/local/bin
  on "$1" "chmod -R 755 /usr/local/bin && pause=$PAUSE number=$3 addresses='$addresses' sh -e" <node.sh
  send "$1" "$2" /usr/local/bin
}

has_serving_requests() {
  requests=$(kubectl get csr --field-selector spec.signerName=kubernetes.io/kubelet-serving --no-headers) &&
    [ "$(grep -o 'system:node:[^ ]*' <<<"$requests" | sort -u | wc -l)" = "$count" ]
}

back_up() {
  local pki=/etc/kubernetes/pki/etcd
  on "$first" "etcd=\$(ctr -n k8s.io containers list -q 'labels.\"io.kubernetes.container.name\"==etcd' | head -n 1) &&
    ctr -n k8s.io tasks exec --exec-id backup \$etcd etcdctl --cacert $pki/ca.crt --cert $pki/peer.crt \
      --key $pki/peer.key snapshot save /var/lib/etcd/backup.db >&2 &&
    tar -cz /var/lib/etcd/backup.db /etc/kubernetes" </dev/null >backup.tar.gz
}

cat >settings/apiserver/encryption.yaml <<END
apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources:
  - resources: [secrets]
    providers: [{secretbox: {keys: [{name: first, secret: "$(head -c 32 /dev/urandom | base64)"}]}}, {identity: {}}]
END
# The workers are prepared while the init runs, as Orbiter does it.
prepare "$first" control-plane 0
note "the control plane is prepared"
jobs=() number=0
for worker in "${@:2}"; do
  number=$((number + 1))
  prepare "$worker" worker $number &
  jobs+=($!)
done
unpack "$first" settings /etc/kubernetes
on "$first" kubeadm init --config /etc/kubernetes/kubeadm.yml
note "the init is done"
on "$first" cat /etc/kubernetes/admin.conf >kubeconfig
join=$(on "$first" kubeadm token create --print-join-command)
all_succeed "${jobs[@]}"

back_up &
jobs=($!)
for worker in "${@:2}"; do
  on "$worker" "$join" &
  jobs+=($!)
done
# This CoreDNS is older than kubeadm's Corefile, and the machines have no resolver.
kubectl -n kube-system patch configmap coredns \
  --patch '{"data": {"Corefile": ".:53 {\n health\n ready\n kubernetes cluster.local in-addr.arpa\n}\n"}}'
all_succeed "${jobs[@]}"
note "the workers have joined"
eventually has_serving_requests
awk '{print $1}' <<<"$requests" | xargs kubectl certificate approve
kubectl wait nodes --all --for=condition=Ready --timeout=2m
# The new pods get the Corefile, and spread over the nodes.
kubectl -n kube-system delete pods -l k8s-app=kube-dns --grace-period=1 --wait=false
eventually pods_are_ready $((4 + 2 + count))
