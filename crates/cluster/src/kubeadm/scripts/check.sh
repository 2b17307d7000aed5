# Lets the programs of $version judge the settings that were sent. Changes nothing.
receive
[ ! -e "$sent/kubeadm.yaml" ] || "$programs/v$version/kubeadm" config validate --config "$sent/kubeadm.yaml" >/dev/null ||
  refuse check "kubeadm refuses the settings; correct spec.kubeadm or spec.kubeProxy"
containerd --config "$sent/containerd.toml" config dump >/dev/null ||
  refuse check "containerd refuses the settings; correct spec.containerd"
