#!/bin/sh
# Runs a control plane in the current folder until standard input closes, which it does however the tests end.
set -eu
etcd=http://127.0.0.1:$1
peer=http://127.0.0.1:$2
port=$3
folder=$PWD
children=
# Rarer garbage collections trade memory for processor time.
export GOGC=400

finish() {
  # shellcheck disable=SC2086
  kill -KILL $children 2>/dev/null || true
  wait
  rm -rf "$folder"
}
trap finish EXIT
trap exit HUP INT TERM

etcd --data-dir etcd --unsafe-no-fsync --listen-client-urls "$etcd" --advertise-client-urls "$etcd" \
  --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer" --initial-cluster "default=$peer" \
  --heartbeat-interval 20 --election-timeout 200 >etcd.log 2>&1 &
children=$!

kube-apiserver --etcd-servers "$etcd" --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port "$port" \
  --allow-privileged --endpoint-reconciler-type none --tls-cert-file server.crt --tls-private-key-file server.key \
  --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/20 \
  --service-account-key-file server.crt --service-account-signing-key-file server.key \
  --service-account-issuer https://localhost --disable-admission-plugins ServiceAccount \
  --audit-policy-file audit.json --audit-log-path audit.log >apiserver.log 2>&1 &
children="$children $!"

# The first line says that the API server is ready.
read -r _
kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
  --kube-api-qps 500 --kube-api-burst 500 --controllers \
  resourcequota,deployment,replicaset,job,statefulset,daemonset,garbagecollector,namespace,persistentvolumeclaim-protection-controller,clusterrole-aggregation \
  >controller-manager.log 2>&1 &
children="$children $!"
read -r _ || true
