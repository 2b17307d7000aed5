# shellcheck shell=sh disable=SC2154
# Prints the services in $units that do not stay up for $seconds. systemd calls most started as soon as they are forked.

set -f
for unit in $units; do
  set -- "$@" "$(systemctl show -p InvocationID --value -- "$unit")"
done
sleep "$seconds"
for unit in $units; do
  if ! systemctl is-active -q -- "$unit" || [ "$(systemctl show -p InvocationID --value -- "$unit")" != "$1" ]; then
    printf '%s\n' "$unit"
    true >"$notes/failed.$unit" || :
  fi
  shift
done
