# Claims the machine for $cluster, and lists the programs in the folder of $version.
if [ ! -e $state/claim ]; then
  for path in $kube/kubelet.conf $kube/pki/ca.crt /var/lib/etcd/member; do
    [ ! -e $path ] || fail "$path belongs to another cluster; reset the machine by hand, or use another"
  done
  mkdir -p $state/before
  [ ! -e /etc/containerd/config.toml ] || cp -p /etc/containerd/config.toml $state/before/containerd.toml
  ! systemctl is-enabled --quiet containerd 2>/dev/null || : >$state/before/containerd-enabled
  printf 'CLUSTER=%s\nSINCE=%s\n' "$cluster" "$now" | put $state/claim
fi
require_claim
mkdir -p "$programs/v$version/cni" $programs/ids
# Most versions share their runtime. $runtime has a line "ID NAME" for each of its programs.
echo "$runtime" | while read -r id name; do
  known=$(cat "$programs/ids/$id" 2>/dev/null) || continue
  [ ! -e "$programs/v$version/$name" ] || continue
  forget_artifact "v$version/$name"
  if ln "$programs/$known" "$programs/v$version/$name" 2>/dev/null; then echo "v$version/$name" >"$programs/ids/$id"; fi
done
find "$programs/v$version" -type f -perm -100 -printf '%P\n'
