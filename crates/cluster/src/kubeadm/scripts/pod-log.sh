# Prints the end of the log of $pod in kube-system, through the API server of this control plane.
# shellcheck source=/dev/null
. /var/lib/orbiter/kubernetes/member
pki=/etc/kubernetes/pki
curl -q -s --noproxy '*' --max-time 10 --cacert $pki/ca.crt --cert $pki/apiserver-kubelet-client.crt \
  --key $pki/apiserver-kubelet-client.key \
  "https://$URL_HOST:$API_PORT/api/v1/namespaces/kube-system/pods/$pod/log?tailLines=12"
