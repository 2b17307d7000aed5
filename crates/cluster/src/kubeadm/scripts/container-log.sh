# Prints the newest log that is not empty of the container $container in kube-system. Fails if there is none.
# shellcheck disable=SC2012 # The kubelet numbers these files.
newest=$(ls -t /var/log/pods/kube-system_*/"$container"/*.log 2>/dev/null | while read -r file; do
  if [ -s "$file" ]; then echo "$file"; fi
done | head -n 1)
[ -n "$newest" ] && tail -n 40 "$newest" | cut -d ' ' -f 4-
