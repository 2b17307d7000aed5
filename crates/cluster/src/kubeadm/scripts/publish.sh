# Stores the settings in the cluster for those who join, and installs the add-ons that were sent.
receive
# No phase needs another, and each spends most of its time on its client's rate limit.
begin_phase() {
  quietly kubeadm init phase "$@" --config "$sent/kubeadm.yaml" </dev/null &
  phases="${phases-} $!"
}
begin_phase upload-config all
begin_phase bootstrap-token --skip-token-print
# A phase that is named runs even if the settings disable it.
while read -r addon; do begin_phase addon "$addon"; done <"$sent/addons"
status=0
for phase in $phases; do wait $phase || status=1; done
exit $status
