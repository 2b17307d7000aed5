# shellcheck shell=sh disable=SC2154
# The parts of a batch. Orbiter sets $mark, $notes, $inventory, $proxy_file and $cas_file, and appends the calls.
# Each part is safe to repeat, and what must follow a change is noted on disk before the change is made.

stage=$notes/stage

fail() {
  printf '%s\n' "$*" >&2
  exit 1
}

# Content is written with printf, which must not put it on a command line.
case $(command -v printf) in /*) fail "the host's sh has no built-in printf; make /bin/sh dash or bash" ;; esac

# put PATH TEXT: dash would call a full disk an I/O error.
put() {
  printf %s "$2" >"$1" || fail "cannot write $1; check that its disk has free space"
}

put_line() {
  put "$1" "$2
"
}

# Never replaces a mark, should another orb have been faster.
set_mark() {
  mkdir -p "${mark%/*}"
  put_line "$mark.new" "$1"
  sync -d "$mark.new"
  ln "$mark.new" "$mark" || fail "the machine was marked meanwhile; plan again"
  rm "$mark.new"
}

# The plan was made for the machine whose mark holds $1, and another may have its address by now.
expect_mark() {
  found=
  if [ -f "$mark" ]; then read -r found <"$mark" || :; fi
  case $found in *"\"$1\""*) ;; *) fail "the machine's mark changed since it was probed; plan again" ;; esac
  clear_stage
  [ -d "$stage" ] || (umask 077 && mkdir -p "$stage")
  trap clear_stage EXIT
}

# Most batches leave the folder empty, and it then stays for the next.
clear_stage() {
  for left in "$stage"/* "$stage"/.[!.]*; do
    if exists "$left"; then rm -rf "$stage"; fi
  done
}

remove_mark() {
  rm -rf "$notes" "$rollback_folder"
  rm -f "$mark" "$mark.new"
  rmdir "${mark%/*}" 2>/dev/null || :
}

# keep_original KEY PATH: the host is about to lose its records, and with them the only copy of what we replaced.
keep_original() {
  exists "$notes/original.$1" || return 0
  [ "$(describe_file "$notes/original.$1")" != "$(describe_file "$2")" ] || return 0
  kept=${mark%/*}/originals$2
  (umask 077 && mkdir -p -- "${kept%/*}")
  mv --backup=numbered -T -- "$notes/original.$1" "$kept"
}

# The other orb's records go first. Its notes of which files hold secrets stay, so that no diff shows one.
take_mark() {
  for record in "$notes"/*; do
    case ${record##*/} in stage | secret.*) ;; *) rm -rf -- "$record" ;; esac
  done
  rm -rf "$rollback_folder"
  put_line "$stage/mark" "$1"
  sync -d "$stage/mark"
  mv -f "$stage/mark" "$mark"
}

# Only root may read it, since it holds digests of secrets.
set_inventory() {
  umask 077
  put_line "$stage/inventory" "$1"
  umask 022
  sync -d "$stage/inventory"
  mv -f "$stage/inventory" "$inventory"
}

note() {
  for name; do true >"$notes/$name"; done
}

drop_notes() {
  for dropped; do
    exists "$notes/$dropped" || continue
    (cd "$notes" && rm -f -d -- "$@")
    return
  done
}

# receive [STAGED SIZE]...: takes the contents that follow the script. The input ends only if it came whole and under a
# lease that is still the newest, so the batch waits for that end.
receive() {
  umask 077
  while [ $# != 0 ]; do
    dd bs=256k iflag=count_bytes,fullblock count="$2" >"$stage/$1" 2>/dev/null ||
      fail "cannot write $stage/$1; check that its disk has free space"
    shift 2
  done
  umask 022
  read -r _ || :
}

# stage_text STAGED TEXT
stage_text() {
  put "$stage/$1" "$2"
}

stage_folders() (
  cd "$stage" && mkdir -p -- "$@"
)

# copy_text KEY TEXT, copy_received KEY: keeps a content that is in force, to repair drift while a newer one is failed.
copy_text() {
  umask 077
  put "$notes/copy.$1" "$2"
  umask 022
}

copy_received() {
  mv -f -T "$stage/copy.$1" "$notes/copy.$1"
}

# stage_copy KEY PATH SHA256
stage_copy() {
  cat "$notes/copy.$1" >"$stage/.orbiter-$1"
  [ "$(sha256sum <"$stage/.orbiter-$1")" = "$3  -" ] ||
    fail "the host's copy of the last good $2 is damaged; revert or correct the failed change"
}

# set_attributes OWNER:GROUP MODE STAGED...: chown comes first, as it clears the setuid and setgid bits.
set_attributes() (
  owner=$1 mode=$2
  shift 2
  cd "$stage" || exit
  chown -- "$owner" "$@" || reject "the host has no user or group $owner; install the package that makes it, or correct it"
  chmod "$mode" "$@"
)

# inherit_attributes KEY PATH [owner] [group] [mode]: for a file that a package has brought since the probe.
inherit_attributes() {
  [ -f "$2" ] || return 0
  staged=$stage/.orbiter-$1 mode=$(stat -c %a "$stage/.orbiter-$1") path=$2
  shift 2
  for attribute; do
    case $attribute in
    owner) chown "+$(stat -L -c %u -- "$path")" "$staged" ;;
    group) chgrp "+$(stat -L -c %g -- "$path")" "$staged" ;;
    mode) mode=$(stat -L -c %a -- "$path") ;;
    esac
  done
  chmod "$mode" "$staged"
}

# save_original KEY PATH: for a file that is about to enter the inventory. The original may be an empty folder.
save_original() {
  if exists "$notes/original.$1"; then drop_notes "original.$1"; fi
  if is_mounted_file "$2"; then note "mount.$1"; fi
  exists "$2" || return 0
  if is_folder "$2" && ! is_empty_folder "$2"; then
    fail "$2 is a folder with files in it; move them away, or manage another path"
  fi
  cp -a -T -- "$2" "$stage/original"
  [ -L "$2" ] || sync -d "$stage/original"
  mv -f -T "$stage/original" "$notes/original.$1"
}

# make_folder KEY PATH
make_folder() {
  [ ! -d "$2" ] || return 0
  if [ -e "$2" ] || [ -L "$2" ]; then fail "$2 is no folder, but a managed file lies in it; move it away"; fi
  note "folder.$1"
  mkdir -- "$2"
  relabel "$2"
}

# drop_folder KEY PATH: if we made it and it is empty.
drop_folder() {
  drop_private_folder "$2/"
  if [ -e "$notes/folder.$1" ] && { [ ! -e "$2" ] || rmdir -- "$2" 2>/dev/null; }; then drop_notes "folder.$1"; fi
}

has_acl() {
  case $(ls -ldn -- "$1") in ??????????+*) ;; *) return 1 ;; esac
}

# look_for_acls PATH...: most files have none, which one ls shows for all of them. Only a name can mislead it, and
# then towards `may_have_acls=true`.
may_have_acls=false
look_for_acls() {
  listing=$(ls -ldn -- "$@" 2>/dev/null) || :
  case $listing in *'+ '*) may_have_acls=true ;; esac
}

# require_known_mount KEY PATH: only the file that was mounted there at the takeover has a saved original.
require_known_mount() {
  [ -e "$notes/mount.$1" ] || fail "another file has been mounted over $2; unmount it, or manage that file"
}

# fit_to_target KEY PATH plain|secret: a file that is mounted is set aside for `replace`. Any other keeps its ACL,
# unless it is to hold a secret, which only its mode may open.
fit_to_target() {
  staged=$stage/.orbiter-$1
  if is_mounted_file "$2"; then
    require_known_mount "$1" "$2"
    if [ "$3" = secret ] && has_acl "$2"; then fail "$2 is a mount point whose ACL would open the secret; remove the ACL"; fi
    mv -T "$staged" "$stage/mounted.$1"
  elif [ "$3" = plain ] && [ -f "$2" ] && [ ! -L "$2" ] && $may_have_acls && has_acl "$2"; then
    mode=$(stat -c %a "$staged")
    cp --attributes-only --preserve=mode -T -- "$2" "$staged"
    chmod "$mode" "$staged"
  fi
}

# deliver plain|secret FOLDER STAGED...: brings files onto the folder's file system, whole and with their attributes.
# They were prepared where only root can reach, so a user who owns the folder cannot redirect a write or a chmod.
deliver() (
  kind=$1 folder=$2
  shift 2
  cd "$stage" || exit
  for name; do
    shift
    [ ! -e "$name" ] || set -- "$@" "$name"
  done
  [ $# != 0 ] || exit 0
  drop_private_folder "$folder"
  if [ "$kind" = plain ] && $may_have_acls && has_acl "$folder"; then
    through_private_folder create_here "$stage" "$folder" "$@"
  else
    mv -f -t "$folder" -- "$@" && cd "$folder" && sync -d -- "$@"
  fi && exit
  # What has arrived in part must not keep a disk full.
  cd "$folder" && rm -rf -- .orbiter-acl "$@"
  exit 1
)

# add_files FOLDER STAGED_FOLDER NAME...: for new files that were staged under their own names, so that one mv renames
# them all into place.
add_files() (
  folder=$1 from=$stage/$2
  shift 2
  if has_acl "$folder"; then
    through_private_folder create_here "$from" "$folder" "$@"
  else
    through_private_folder move_here "$from" "$folder" "$@" ||
      { [ -e "$from/$1" ] && move_singly "$from" "$folder" "$@"; }
  fi && cd "$folder" && relabel "$@" && exit
  drop_private_folder "$folder"
  exit 1
)

# move_singly FROM FOLDER NAME...: for a file system with fixed modes, such as FAT, on which no subfolder is private.
move_singly() (
  from=$1 folder=$2 arrived=$2.orbiter-acl
  shift 2
  drop_private_folder "$folder" || exit
  for name; do
    mv -f -T -- "$from/$name" "$arrived" && sync -d -- "$arrived" && mv -f -T -- "$arrived" "$folder$name" || exit
  done
)

drop_private_folder() {
  if exists "$1.orbiter-acl"; then rm -rf -- "$1.orbiter-acl"; fi
}

# through_private_folder move_here|create_here FROM FOLDER NAME...: the files reach the disk in a subfolder that only
# root can enter, and are then renamed into the folder.
through_private_folder() (
  bring=$1 from=$2 folder=$3 private=$3.orbiter-acl
  shift 3
  drop_private_folder "$folder" && mkdir -m 700 -- "$private" && cd -P -- "$private" || exit
  # shellcheck disable=SC3013,SC3067
  case $([ .. -ef "$folder" ] && [ -O . ] && stat -c %a .) in
  700 | 2700) ;;
  *) fail "$private was replaced while it was in use; see who else writes to $folder" ;;
  esac
  # A batch that is killed before the final labels are set then leaves the folder's default, and not that of the stage.
  "$bring" "$from" "$@" && relabel "$@" && sync -d -- "$@" && mv -f -t .. -- "$@" && rmdir -- "$private"
)

# move_here FROM NAME...
move_here() {
  source=$1
  shift
  for name; do
    shift
    set -- "$@" "$source/$name"
  done
  mv -t . -- "$@"
}

# create_here FROM NAME...: a file gets a default ACL only when it is created. The subfolder has inherited that ACL.
create_here() {
  source=$1
  shift
  for name; do
    if has_acl "$source/$name"; then
      mv -T "$source/$name" "./$name" || return
    else
      cat "$source/$name" >"./$name" && chown --reference="$source/$name" "./$name" || return
      chmod --reference="$source/$name" "./$name" && rm "$source/$name" || return
    fi
  done
}

# replace KEY PATH
replace() {
  if [ -e "$stage/mounted.$1" ]; then
    overwrite "$stage/mounted.$1" "$2"
    return
  fi
  rename_over "${2%/*}/.orbiter-$1" "$2" || {
    rm -f -- "${2%/*}/.orbiter-$1"
    fail "cannot replace $2; check that it is not immutable, and no folder that is mounted or has files in it"
  }
  relabel "$2"
}

# Under SELinux, a file that is moved keeps the label of the folder that it was made in.
relabel() {
  if [ -e /sys/fs/selinux/enforce ] && command -v restorecon >/dev/null; then restorecon -- "$@"; fi
}

# undo KEY PATH
undo() {
  if [ -d "$2" ]; then
    return 0
  elif exists "$notes/original.$1"; then
    if is_mounted_file "$2"; then require_known_mount "$1" "$2"; fi
    put_back "$notes/original.$1" "$stage/.orbiter-$1" "$2"
    is_mounted_file "$2" || relabel "$2"
  else
    rm -f -- "$2" "${2%/*}/.orbiter-$1"
  fi
}

# save_original_sysctl KEY PATH: for a setting that is about to enter the inventory.
save_original_sysctl() {
  if [ -f "$2" ]; then cat -- "$2" >"$notes/sysctl.$1" || :; fi
}

# undo_sysctl KEY PATH FILE: a value that someone else has set since then stays.
undo_sysctl() {
  [ -s "$notes/sysctl.$1" ] && [ -f "$2" ] && [ -f "$3" ] || return 0
  found=$(tr -s '\t\n ' '   ' <"$2")
  case $(cat -- "$3") in *" = ${found% }") cat "$notes/sysctl.$1" >"$2" || : ;; esac
}

# set_sysctl KEY PATH VALUE
set_sysctl() {
  [ -f "$2" ] || reject "the kernel has no setting $1; correct the key, or load the module that has it"
  printf '%s\n' "$3" >"$2" || reject "the kernel refuses $1 = $3; correct the value, or drop it for this host"
  found=$(tr -s '\t\n ' '   ' <"$2")
  [ "${found% }" = "$3" ] || reject "the kernel reads $1 back as ${found% }; write the value that way"
}

# with_egress COMMAND...: runs a package manager with the orb's proxy and CAs. The host's own settings stay as they are.
with_egress() (
  set -a
  # shellcheck source=/dev/null
  [ ! -f "$proxy_file" ] || . "$proxy_file"
  set +a
  if [ -f "$cas_file" ]; then
    # Not in $stage, as apt downloads as a user of its own.
    bundle=/run/orbiter-cas.pem
    cat "$cas_file" /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt >$bundle 2>/dev/null || :
    chmod 644 $bundle
    case $1 in
    apt-get) shift && set -- apt-get -o "Acquire::https::CAInfo=$bundle" "$@" ;;
    dnf) shift && set -- dnf "--setopt=sslcacert=$bundle" "$@" ;;
    esac
  fi
  exec "$@"
)

# Runs apt-get or dpkg, again for as long as another process holds their locks. Leaves the output in $said.
retry_while_locked() {
  tries=0
  until said=$(with_egress "$@" 2>&1); do
    case $said in
    *'Could not get lock'* | *'Unable to acquire the dpkg'* | *'locked by another process'*) ;;
    *) return 1 ;;
    esac
    tries=$((tries + 1))
    [ "$tries" -lt 600 ] || fail "$said" "Another process has held the lock for ten minutes; wait for it, or end it"
    sleep 1
  done
}

apt_get() {
  retry_while_locked apt-get -y -q --no-install-recommends \
    -o Dpkg::Options::=--force-confdef -o Dpkg::Options::=--force-confold -o Dpkg::Use-Pty=0 "$@"
}

removable=
allow_removal() {
  removable="$removable $* "
}

# apt removes nothing, unless a dry run shows that it would remove only what is allowed.
apt_install() {
  set -- --allow-downgrades -o APT::Cmd::Pattern-Only=true -- "$@"
  refusal=--no-remove
  if [ -n "$removable" ] && apt_get -s install "$@"; then
    refusal=
    for name in $(printf '%s\n' "$said" | sed -n 's/^Remv \([^ ]*\).*/\1/p'); do
      case $removable in *" $name "*) ;; *) refusal=--no-remove ;; esac
    done
  fi
  apt_get install ${refusal:+"$refusal"} "$@"
}

mark_manual() {
  apt-mark -q manual -- "$1" >/dev/null
}

prepare_dpkg() {
  # needrestart would restart services without Orbiter's admission.
  export DEBIAN_FRONTEND=noninteractive APT_LISTCHANGES_FRONTEND=none NEEDRESTART_SUSPEND=1 UCF_FORCE_CONFFOLD=1
  # Finishes an interrupted run. What it cannot mend, apt may.
  retry_while_locked dpkg --force-confdef --force-confold --configure -a || :
}

# A pin is at fault if complete lists lack its version, or if its own scripts fail. Any other cause may pass.
explain_apt() {
  cause="apt cannot install $*; check the names, versions and the host's sources"
  case "$is_updated $* | $said" in
  *'No space left'*) ;;
  *'remove is disabled'*)
    note apt-removes
    fail "apt would remove other packages to install $*; run \`orbiter plan\` to see which"
    ;;
  true*=*"' was not found"* | true*=*'|'*'Unable to locate package'*) reject "$cause" "$said" ;;
  *=*'|'*'dpkg returned an error code'*) reject "$cause" "$said" ;;
  esac
  fail "$said" "| $cause"
}

# install_packages NAME[=VERSION]...
install_packages() {
  if ! has_apt; then
    dnf_install "$@"
    return
  fi
  prepare_dpkg
  if [ -e "$notes/apt-update" ] || ! apt_install "$@"; then
    # One broken source fails the update without harming the others.
    is_updated=true
    retry_while_locked apt-get update -q -o APT::Update::Error-Mode=any || {
      printf '%s\n' "$said" >&2
      is_updated=false
    }
    drop_notes apt-update
    apt_install "$@" || explain_apt "$@"
  fi
  if [ -n "$removable" ]; then drop_notes apt-removes; fi
  for package; do
    # shellcheck disable=SC2016
    case $(dpkg-query -W -f ' ${db:Status-Status}' -- "${package%%=*}" 2>/dev/null) in
    *' installed'* | *' triggers-'*) ;;
    *) fail "$package is only a name that other packages provide; list one of those" ;;
    esac
  done
}

reload_units() {
  if [ -d /run/systemd/system ]; then systemctl daemon-reload; fi
  drop_notes daemon-reload
}

set_enabled() {
  said=$(systemctl "$1" -q -- "$2" 2>&1) || reject "cannot $1 $2; check its name, and that its package is listed" "$said"
}

# control VERB UNIT
control() {
  # Earlier failures would count against the unit's start limit.
  systemctl reset-failed -- "$2" 2>/dev/null || :
  if ! systemctl "$1" -- "$2"; then
    note "failed.$2"
    reject "$2 failed to $1; read \`journalctl -u $2\` on the host" "$(journalctl -q -o cat -n 20 -u "$2" 2>&1)"
  fi
  drop_notes "restart.$2" "reload.$2" "failed.$2"
}

# For a service that is no longer ours, and may well be unable to run without our files.
refresh() {
  systemctl try-restart -- "$1" 2>/dev/null || :
  drop_notes "restart.$1" "reload.$1"
}

# restore_service UNIT enable|disable|'' start|stop: for a service that has left the tree, and may be gone by now.
restore_service() {
  [ "$(systemctl show -p LoadState --value -- "$1")" = loaded ] || return 0
  if [ -n "$2" ]; then set_enabled "$2" "$1"; fi
  control "$3" "$1"
}

retire() {
  if [ "$(systemctl show -p LoadState --value -- "$1")" != not-found ]; then systemctl disable -q --now -- "$1"; fi
}
