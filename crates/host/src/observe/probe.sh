# shellcheck shell=sh disable=SC2154,SC3013
# The functions of a probe. They change nothing, and a call starts only a few processes.
# Orbiter splits a long list of paths over several calls, whose sections it joins.
# Orbiter sets $marker, $notes, $rollback_folder and $cluster_folder, and appends the calls.

section() {
  printf '\n%s %s\n' "$marker" "$1"
}

read_basics() {
  section flags
  if [ -d /run/systemd/system ]; then echo systemd; fi
  if [ -e /etc/orbiter/paused ]; then echo paused; fi
  if orbiter_is_locked; then printf 'locked ' && orbiter_describe_lock; fi
  if has_apt; then echo apt; elif has_dnf; then echo dnf; fi
  # The node of a detached cluster is still a member, but has no claim.
  if [ -d "$cluster_folder" ] && { [ -e "$cluster_folder/claim" ] || [ ! -e "$cluster_folder/member" ]; }; then
    echo clustered
  fi
  for saved in "$rollback_folder"/*.* "$rollback_folder"/*.*/*.restore; do
    if [ -e "$saved" ]; then echo "saved ${saved#"$rollback_folder"/}"; fi
  done
  section connection
  echo "$SSH_CONNECTION"
  section architecture
  # Linux has the file since 6.1, and it saves a process.
  if { read -r architecture </proc/sys/kernel/arch; } 2>/dev/null; then echo "$architecture"; else uname -m; fi
  section notes
  for note in "$notes"/*; do printf '%s\n' "${note##*/}"; done
}

read_addresses() {
  section addresses
  if command -v ip >/dev/null; then ip -o address show; fi
}

# Prints the files that exist, each under a heading with its name.
read_texts() {
  for path; do
    shift
    if [ -f "$path" ] && [ -r "$path" ]; then set -- "$@" "$path"; fi
  done
  section texts
  head -v -c 100000000 -- "$@"
}

# One letter per path, then the attributes and hashes of those that have content. No name needs to be parsed.
read_files() {
  kinds=
  for path; do
    if [ -f "$path" ]; then
      if [ -L "$path" ]; then kinds=${kinds}l; else kinds=${kinds}f; fi
    elif [ -L "$path" ] && [ ! -d "$path" ]; then
      kinds=${kinds}d
    elif [ -d "$path" ] && [ ! -L "$path" ] && count=$(timeout 5 du -s -l --inodes -- "$path" 2>/dev/null); then
      kinds=${kinds}F
      section inodes
      echo "${count%%[!0-9]*}"
    elif [ -e "$path" ]; then
      kinds=${kinds}o
    else
      kinds=${kinds}n
    fi
  done
  section kinds
  printf %s "$kinds"
  case $kinds in *[!fl]*)
    # The list is rebuilt in one go from references such as "${2}", so no path is evaluated.
    references='' index=0
    for path; do
      index=$((index + 1))
      case $kinds in [fl]*) references="$references \"\${$index}\"" ;; esac
      kinds=${kinds#?}
    done
    eval "set -- $references"
    ;;
  esac
  section attributes
  [ $# = 0 ] || read_attributes "$@"
  section hashes
  # Without line ends, sha256sum writes in large blocks.
  [ $# = 0 ] || sha256sum --zero -- "$@"
}

# stat looks the names up anew for each file, which takes most of its time. That is spared where root owns all files.
read_attributes() {
  if [ -n "${expects_root-}" ]; then
    attributes=$(stat -L -c '%a:%s:+%u:+%g:root:root' -- "$@")
    case $attributes in *+[!0]*) ;; *) printf '%s\n' "$attributes" && return ;; esac
  fi
  stat -L -c '%a:%s:+%u:+%g:%U:%G' -- "$@"
}

# read_contents KEY:PATH...: one letter per path, then the contents end to end. Never a file that holds a secret.
read_contents() {
  section shown
  for entry; do
    shift
    if [ -f "${entry#*:}" ] && [ ! -e "$notes/secret.${entry%%:*}" ]; then
      set -- "$@" "${entry#*:}"
      printf y
    else
      printf n
    fi
  done
  section contents
  [ $# = 0 ] || cat -- "$@"
}

# Like read_contents, for the files that any user can read. A closed folder keeps a file as private as its mode would.
read_public_contents() {
  # shellcheck disable=SC2016
  letters=$(chroot --userspec=+65534:+65534 --groups=+65534 / sh -c \
    'for entry; do if [ -r "${entry#*:}" ]; then printf y; else printf n; fi; done' sh "$@" 2>/dev/null) || letters=
  for entry; do
    shift
    case $letters in y*) set -- "$@" "$entry" ;; *) set -- "$@" : ;; esac
    letters=${letters#?}
  done
  read_contents "$@"
}

# read_changed_packages STAMP NAME=[VERSION]...: lists nothing while dpkg's and apt's records still have that stamp.
read_changed_packages() {
  known=$1 stamp=
  shift
  if has_apt && [ -f /var/lib/dpkg/status ]; then
    stamp=$(stat -L -c '%i %s %.9Z' /var/lib/dpkg/status /var/lib/dpkg/updates /var/lib/apt/extended_states 2>/dev/null) || :
  fi
  section package-stamp
  printf %s "$stamp"
  if [ -z "$stamp" ] || [ "$stamp" != "$known" ]; then read_packages "$@"; fi
}

# read_packages NAME=[VERSION]...
read_packages() {
  section packages
  names=
  for package; do names="$names ${package%%=*}"; done
  if ! has_apt; then
    # shellcheck disable=SC2086
    if has_dnf; then read_rpms $names; fi
    return 0
  fi
  # Status 1 means that some are unknown.
  # shellcheck disable=SC2016,SC2086
  listing=$(dpkg-query -W -f '${Architecture} ${db:Status-Status} ${Package}=${Version} \n' -- $names 2>/dev/null) ||
    [ $? = 1 ]
  printf '%s\n' "$listing"
  missing='' headings=
  for package; do
    case $package in *=) line=" installed $package" ;; *) line=" installed $package " ;; esac
    case $listing in
    *"$line"*) headings="$headings -e ^Package:.${package%%[:=]*}\$" ;;
    *) missing="$missing ${package%=}" ;;
    esac
  done
  section automatic
  # shellcheck disable=SC2086
  [ -z "$headings" ] || grep -s -A2 $headings /var/lib/apt/extended_states || :
  [ -n "$missing" ] || return 0
  read_package_locks
  # apt takes a while to say what it would remove, so it is asked only once an install has been refused for that.
  [ -e "$notes/apt-removes" ] || return 0
  section removals
  for package in $missing; do
    apt-get -s --no-install-recommends --allow-downgrades -o APT::Cmd::Pattern-Only=true install -- "$package" 2>/dev/null |
      sed -n "s/^Remv \([^ ]*\).*/${package%%=*} \1/p"
  done
}

# Lists packages in the form of dpkg's listing. An error stays in the output, so it does not read as "not installed".
read_rpms() {
  rpm -q --qf '%{ARCH} installed %{NAME}=%|EPOCH?{%{EPOCH}:}|%{VERSION}-%{RELEASE}\n' -- "$@" 2>&1 |
    sed -e '/^package .* is not installed$/d' -e '/^warning: /d' -e 's/^error: .*/error/' -e 's/=0:/=/'
}

# as_account PASSWD_LINE COMMAND...: like as_user, without its two lookups.
as_account() (
  fields=${1#*:*:}
  uid=${fields%%:*} fields=${fields#*:}
  shift
  exec chroot --userspec="+$uid:+${fields%%:*}" / "$@"
)

# read_user NAME SUDO_FILE: sections of its own, since the user decides what authorized_keys holds.
read_user() {
  section "account $1"
  # Status 2 means that there is none.
  account=$(getent passwd "$1") || [ $? = 2 ]
  if [ -n "$account" ]; then
    expiry=$(getent shadow "$1") || expiry=
    expiry=${expiry#*:*:*:*:*:*:*:}
    printf '%s\n' "${account##*:}" "${expiry%%:*}" "$(id -Gn -- "$1" 2>/dev/null)"
  fi
  section "sudo $1"
  if [ -f "$2" ]; then cat -- "$2"; fi
  section "keys $1"
  home=${account%:*}
  keys=${home##*:}/.ssh/authorized_keys
  # Root may be unable to look into a home folder on NFS.
  if [ -n "$account" ] && { [ -f "$keys" ] || as_account "$account" timeout 5 test -f "$keys" 2>/dev/null; }; then
    as_account "$account" timeout 5 head -c 1000000 -- "$keys" 2>/dev/null || section "unread $1"
  fi
}

# Names a process that holds a lock of dpkg or apt.
read_package_locks() {
  section package-locks
  locks=$(cat /proc/locks)
  while read -r _ kind _ _ holder _; do
    [ "$kind" = POSIX ] || continue
    for descriptor in "/proc/$holder/fd/"*; do
      for lock in /var/lib/dpkg/lock-frontend /var/lib/dpkg/lock /var/lib/apt/lists/lock; do
        if [ "$descriptor" -ef "$lock" ] && read -r name <"/proc/$holder/comm"; then
          printf '%s (process %s) holds %s\n' "$name" "$holder" "$lock"
          return
        fi
      done
    done
  done <<END
$locks
END
}

read_services() {
  section uptime
  read -r uptime </proc/uptime && echo "${uptime%%.*}"
  section services
  [ -d /run/systemd/system ] || return 0
  systemctl show -p LoadState,ActiveState,UnitFileState,NRestarts,ActiveEnterTimestampMonotonic -- "$@"
}

# run_script SECTION SCRIPT
run_script() {
  section "$1"
  (
    set +eu
    eval "$2"
  ) 2>/dev/null || :
}

run_check() {
  section check
  if timeout -k 1 10 sh -c "$1" >/dev/null 2>&1; then echo passes; else echo fails; fi
}
