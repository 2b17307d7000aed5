# Makes the machine the first control plane of a new cluster.
receive
begin_membership
install_keys
# Only its first start lets etcd create a cluster. From then on its manifest says that the cluster exists.
later=upload-config,upload-certs,mark-control-plane,bootstrap-token,addon,show-join-command
quietly kubeadm init --config "$sent/first-start.yaml" --skip-phases control-plane,wait-control-plane,kubelet-finalize,$later
answers http://localhost:2381/health 120 || fail "etcd does not start; see journalctl -u kubelet and /var/log/pods"
systemctl stop kubelet
stop_containers etcd
# The last phase restarts the kubelet, which then registers at once and not after a pause of up to 7 s.
quietly kubeadm init --config "$sent/kubeadm.yaml" --skip-phases preflight,certs,kubeconfig,$later
# This also gives admin.conf its role. The other phases are left to publish.sh.
quietly kubeadm init phase mark-control-plane --config "$sent/kubeadm.yaml"
# No role binding can revoke this kubeconfig, and Orbiter can issue such a one from the stored CA.
rm -f $kube/super-admin.conf
finish_membership
