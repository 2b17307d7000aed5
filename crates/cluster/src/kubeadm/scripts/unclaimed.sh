# A part of the probe. Prints the CA and the kubelet's certificate of a node that no cluster of Orbiter's has claimed.
[ ! -e /var/lib/orbiter/kubernetes/claim ] || exit 0
sed 's/^/authority:/' /etc/kubernetes/pki/ca.crt
sed -n '/BEGIN CERTIFICATE/,/END CERTIFICATE/s/^/kubelet:/p' /var/lib/kubelet/pki/kubelet-client-current.pem
