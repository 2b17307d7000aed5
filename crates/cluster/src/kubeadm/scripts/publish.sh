# Stores the settings in the cluster for those who join, and installs the add-ons that were sent.
receive
quietly kubeadm init phase upload-config all --config "$sent/kubeadm.yaml"
quietly kubeadm init phase bootstrap-token --config "$sent/kubeadm.yaml" --skip-token-print
# A phase that is named runs even if the settings disable it.
while read -r addon; do
  quietly kubeadm init phase addon "$addon" --config "$sent/kubeadm.yaml" </dev/null
done <"$sent/addons"
