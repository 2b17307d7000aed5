# Starts containerd, and lists the ids of the artifacts that the machine has. The runtime has been sent if $has_runtime.
require_claim
if [ "$has_runtime" = true ] && [ ! -e "$programs/v$version/runtime" ]; then
  # The probe reads containerd's version here, which is cheaper than running it.
  said=$("$programs/v$version/containerd" --version 2>/dev/null) || true
  echo "${said:-sent}" | put "$programs/v$version/runtime"
fi
# A member's containerd changes only in an update. Another machine's settings may be for another version.
if [ ! -e $state/member ]; then
  rm -f /etc/containerd/config.toml
  ln -sfn "v$version" $programs/current
  install_runtime
  systemctl daemon-reload
  if runs_runtime; then systemctl start containerd; else systemctl restart containerd; fi
else
  systemctl start containerd
fi
images=$(k8s_ctr images list --quiet)
for id in "$programs"/ids/*; do
  [ -e "$id" ] || continue
  read -r name <"$id"
  if [ -x "$programs/$name" ] || echo "$images" | grep -qxF "$name"; then echo "${id##*/}"; fi
done
