# shellcheck shell=sh disable=SC2154,SC2034
# Follows the library, whose paths are below $root. $before_start is the command of containerd's drop-in.
sent=$root/sent attempt=first
mkdir -p "$sent" "$state" "$root/etc/orbiter" "$root/run"

commit() {
  echo "https_proxy=$1" >"$root/etc/orbiter/containerd.env"
  printf 'subject=ca\n%s-ca\n' "$1" >"$root/etc/orbiter/trusted-cas.pem"
}

start() {
  eval "$before_start"
  echo "$1: $(cat "$root/run/orbiter-egress.env") $(tail -n 1 "$root/run/orbiter-egress")"
}

commit old
start adopted
# This is what release 0.1.0 left on a node.
egress_now >"$state/egress"
egress_is_stale || echo current
commit new
start rebooted
take_egress
start renewed
save_previous
: >"$sent/new-egress"
take_egress
start "changed, restart of $(cat "$state/unfinished")"
restore_previous >/dev/null
start undone
print_egress >"$sent/last-good-egress"
rm "$state/egress" "$sent/new-egress"
print_egress
take_egress
start joined
