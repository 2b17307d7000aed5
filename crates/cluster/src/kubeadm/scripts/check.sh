# Lets the programs of $version check the settings that were sent. Changes nothing.
receive
[ ! -e "$sent/kubeadm.yaml" ] || "$programs/v$version/kubeadm" config validate --config "$sent/kubeadm.yaml" >/dev/null ||
  refuse check "kubeadm refuses the settings; correct spec.kubeadm or spec.kubeProxy"
# A configuration for encryption that takes the place of Orbiter's must be able to read what that has written.
if [ -e "$sent/own-encryption" ] && grep -sqF $kube/apiserver/encryption.json $kube/manifests/kube-apiserver.yaml; then
  own=$(cat "$sent/own-encryption")
  keys=$(grep -o '"secret":"[^"]*' "$sent/apiserver/encryption.json" | cut -d '"' -f 4)
  for key in $keys; do
    printf '%s\n' "$key" | grep -sqFf - -- "$own" ||
      refuse check "$own lacks a key that Secrets are encrypted with; add the provider in $kube/apiserver/encryption.json"
  done
fi
PATH=$programs/v$version:$PATH containerd --config "$sent/containerd.toml" config dump >/dev/null ||
  refuse check "containerd refuses the settings; correct spec.containerd"
