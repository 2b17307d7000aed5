# Takes one artifact from standard input: a program if $size is set, else an image.
forget_artifact "$name"
if [ -n "$size" ]; then
  part=$programs/$name.$$
  trap 'rm -f "$part"' EXIT
  cat >"$part"
  [ "$(wc -c <"$part")" = "$size" ] || fail "$name arrived cut short; run again"
  chmod 755 "$part"
  sync -d "$part"
  mv -f "$part" "$programs/$name"
else
  k8s_ctr images import - >/dev/null
  # The kubelet could not pull it again, so it must not collect it.
  k8s_ctr images label "$name" io.cri-containerd.pinned=pinned >/dev/null
fi
echo "$name" >"$programs/ids/$id"
