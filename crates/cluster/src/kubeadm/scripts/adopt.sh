# Claims a machine that is a node already, and restarts nothing. The claim is written last, so a run that
# is cut short leaves the machine unclaimed.
receive
[ ! -e $state/claim ] || fail "the machine is claimed already; run again"
[ "$(tr -d '[:space:]' <$kube/pki/ca.crt)" = "$(tr -d '[:space:]' <"$sent/ca.crt")" ] ||
  fail "the machine's CA has changed since it was probed; run again"
mkdir -p $state/before
: >$state/before/containerd-enabled
put $state/inherited/settings <"$sent/settings"
# kubeadm writes both of the kubelet's files anew, and Orbiter replaces its command, so what they add is kept here.
[ ! -e "$sent/own-kubelet.conf" ] || put $kube/kubelet.d/90-inherited.conf <"$sent/own-kubelet.conf"
decided='container-runtime-endpoint|pod-infra-container-image|hostname-override|node-ip|(bootstrap-)?kubeconfig|config(-dir)?'
flags=$({
  sed -n 's/^KUBELET_KUBEADM_ARGS="\(.*\)"$/\1/p' /var/lib/kubelet/kubeadm-flags.env 2>/dev/null || :
  systemctl show -p ExecStart --value kubelet | sed -n 's/.*argv\[\]=[^ ]* \(.*\) ; ignore_errors=.*/\1/p'
} | tr '\n' ' ' | sed -E "s/[$][{]?[A-Z_]+[}]? //g; s/--($decided)[= ][^ ]* //g")
printf 'KUBELET_INHERITED_ARGS="%s"\n' "$flags" | put $state/inherited/flags
[ ! -e "$sent/cluster.yaml" ] || put $state/cluster.yaml <"$sent/cluster.yaml"
echo "$version" | put $state/version
echo joined | put $state/phase
put $state/member <"$sent/member"
put $state/claim <"$sent/claim"
