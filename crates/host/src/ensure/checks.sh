# shellcheck shell=sh disable=SC2154
# The checks of staged files. They follow apply.sh.

# check_with PATH COMMAND...
check_with() {
  checked=$1
  shift
  said=$(timeout -k 1 60 "$@" 2>&1 </dev/null) ||
    reject "the new $checked fails its check, so it was not written; correct it ($rejection_log on the host says why)" "$said"
}

# check_if_installed PATH PROGRAM ARGUMENT...
check_if_installed() {
  if command -v "$2" >/dev/null; then check_with "$@"; fi
}

# check_staged KEY PATH COMMAND
check_staged() {
  check_with "$2" sh -c "$3" sh "$stage/.orbiter-$1"
}

# Each built-in check takes KEY PATH.
check_sudoers() {
  check_if_installed "$2" visudo -c -f "$stage/.orbiter-$1"
}

check_haproxy() {
  check_if_installed "$2" haproxy -c -f "$stage/.orbiter-$1"
}

check_keepalived() {
  check_if_installed "$2" keepalived --config-test --use-file="$stage/.orbiter-$1"
}

check_nftables() {
  check_if_installed "$2" nft --check --file "$stage/.orbiter-$1"
}

# check_sshd [KEY PATH]...: sshd checks a copy of its whole configuration, in which the staged files take their places.
check_sshd() {
  sshd=$(command -v sshd) || return 0
  [ -f /etc/ssh/sshd_config ] || return 0
  copy=$stage/ssh names=
  mkdir -p "$copy/sshd_config.d" /run/sshd
  cp /etc/ssh/sshd_config "$copy"
  if [ -d /etc/ssh/sshd_config.d ]; then cp -R -L -T /etc/ssh/sshd_config.d "$copy/sshd_config.d" 2>/dev/null || :; fi
  while [ $# != 0 ]; do
    place=$copy/${2#/etc/ssh/} names="${names:+$names or }$2"
    mkdir -p -- "${place%/*}"
    cp -T -- "$stage/.orbiter-$1" "$place"
    shift 2
  done
  sed -i -E "/^[[:space:]]*Include/I s,([[:space:]=\"])(/etc/ssh/)?sshd_config\\.d/,\\1$copy/sshd_config.d/,g" \
    "$copy/sshd_config"
  check_with "$names" "$sshd" -t -f "$copy/sshd_config"
}

# Makes sshd's files count now. A configuration that shuts Orbiter out must not lie in wait for the next boot.
reload_sshd() {
  sshd=$(command -v sshd) || return 0
  mkdir -p /run/sshd
  said=$("$sshd" -t 2>&1) || reject "sshd refuses its new configuration; correct it" "$said"
  if [ -d /run/systemd/system ]; then
    for name in ssh.service sshd.service; do
      systemctl is-active -q "$name" || continue
      systemctl reset-failed "$name"
      said=$(systemctl reload-or-restart "$name" 2>&1) || reject "sshd fails to reload; correct its configuration" "$said"
      return 0
    done
  fi
  if [ -f /run/sshd.pid ] && read -r listener </run/sshd.pid && grep -qsx sshd "/proc/$listener/comm"; then
    kill -s HUP "$listener"
  fi
}

# After an undo. A configuration that sshd could not start with may have ended it.
restore_sshd() {
  (reload_sshd) || :
  for name in ssh.service sshd.service; do
    if [ -d /run/systemd/system ] && systemctl is-failed -q "$name"; then
      systemctl reset-failed "$name" || :
      systemctl start "$name" || :
    fi
  done
}
