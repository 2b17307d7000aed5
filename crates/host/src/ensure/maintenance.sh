# shellcheck shell=sh disable=SC2154
# The actions of a reboot and of an OS upgrade. They follow apply.sh; Orbiter sets $record_file and appends the calls.

# The plan was made for the boot $1. Once that has ended, the action has to be planned anew.
expect_boot() {
  read -r found </proc/sys/kernel/random/boot_id
  [ "$found" = "$1" ] || exit 0
}

set_record() {
  put_line "$stage/record" "$1"
  sync -d "$stage/record"
  mv -f "$stage/record" "$record_file"
  sync -d "${record_file%/*}"
}

# order_reboot ORDERED REFUSED: the record comes first, as nothing can be written after the order.
order_reboot() {
  set_record "$1"
  systemctl --no-block reboot || {
    set_record "$2"
    fail "the host refuses to reboot; run \`systemctl reboot\` on it to see why"
  }
}

# A boot that never finishes starting is no error, since the pool's check decides whether the host is healthy.
await_startup() {
  timeout 60 systemctl is-system-running --wait >/dev/null 2>&1 || :
}

# upgrade_packages [NAME VERSION]...: the pins hold for this run alone, so there is no hold that could be left behind.
upgrade_packages() {
  if ! has_apt; then
    dnf_upgrade "$@"
    return
  fi
  prepare_dpkg
  {
    [ $# = 0 ] || printf 'Package: %s\nPin: version %s\nPin-Priority: 9999\n\n' "$@"
    [ ! -f /etc/apt/preferences ] || cat /etc/apt/preferences
  } >"$stage/preferences"
  # With a source left out, the host would pass for patched and not be.
  retry_while_locked apt-get update -q -o APT::Update::Error-Mode=any ||
    fail "$said" "| apt cannot read all of the host's sources; repair or remove the one it names"
  apt_get upgrade --with-new-pkgs -o Dir::Etc::Preferences="$stage/preferences" ||
    fail "$said" "| apt cannot upgrade the packages; run \`apt-get upgrade\` on the host to see why"
}

# Debian writes the flag only if a helper package is installed, so a kernel that came during this boot counts too.
needs_reboot() {
  [ ! -e /run/reboot-required ] || return 0
  # A process that maps a deleted program or library still runs the code from before the upgrade.
  if grep -qsE ' r-xp .* /(usr|lib|lib32|lib64|bin|sbin|opt)/.* \(deleted\)$' /proc/[0-9]*/maps; then return 0; fi
  booted=$(sed -n 's/^btime //p' /proc/stat)
  [ -n "$(find /boot -maxdepth 1 -name 'vmlinu[xz]-*' -newerct "@$booted" 2>/dev/null)" ]
}

# finish_upgrade DONE REBOOT_DUE
finish_upgrade() {
  if needs_reboot; then
    set_record "$2"
    exit 0
  fi
  set_record "$1"
}
