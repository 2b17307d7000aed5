# shellcheck shell=sh
# The start of every root shell. Orbiter then sends calls of orbiter_observe and orbiter_perform.
# A random marker precedes and follows a script's output, which tells it from login noise and from a lost connection.

export SSH_CONNECTION="$1" LC_ALL=C
export PATH="${PATH:+$PATH:}/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
umask 022
cd / || exit

# The shell ends when Orbiter closes the channel. A probe that is still running then has timed out, and is killed.
orbiter_probe=
trap '[ -z "$orbiter_probe" ] || [ ! -e "/proc/$orbiter_probe/fd/1" ] || kill -s KILL 0' EXIT

orbiter_mark() {
  printf '%s%s\n' "$orbiter_marker" "$1"
  printf '%s\n' "$orbiter_marker" >&2
}

orbiter_begin() {
  wait
  orbiter_probe='' orbiter_marker=$1 orbiter_script=$2
}

orbiter_run() (
  set -eu
  eval "$orbiter_script"
)

# The host remembers the highest lease number of each orb as the name of an empty file, $orbiter_fence.NUMBER.
# True if this command's lease is older than that.
orbiter_is_fenced() {
  [ -n "$orbiter_lease" ] || return 1
  for orbiter_file in "$orbiter_fence".*; do
    if [ "${orbiter_file##*.}" -gt "$orbiter_lease" ] 2>/dev/null; then return 0; fi
  done
  return 1
}

orbiter_raise_fence() {
  if [ -z "$orbiter_lease" ] || [ -e "$orbiter_fence.$orbiter_lease" ] || orbiter_is_fenced; then return 0; fi
  true >"$orbiter_fence.$orbiter_lease"
}

# orbiter_clean_up [FILE]: removes that file, the locks of shells that have ended, and older lease numbers.
# A number goes only once a higher one is there, so the highest never falls and no lock is needed.
orbiter_clean_up() {
  for orbiter_file in /run/orbiter.lock.*; do
    if [ -e "$orbiter_file" ] && [ ! -d "/proc/${orbiter_file##*.}" ]; then set -- "$@" "$orbiter_file"; fi
  done
  for orbiter_file in "$orbiter_fence".*; do
    if [ -e "$orbiter_fence.$orbiter_lease" ] && [ "${orbiter_file##*.}" -lt "$orbiter_lease" ] 2>/dev/null; then
      set -- "$@" "$orbiter_file"
    fi
  done
  [ $# = 0 ] || rm -f "$@"
}

# Kills the command once the process $1 has read nothing for $orbiter_timeout seconds, or a newer lease has come.
# A command that waits for its input may hold what the next holder needs, such as containerd's lock on an image.
orbiter_watch_input() {
  # A kernel without I/O accounting shows no progress, so there the whole input gets half an hour.
  [ -e /proc/self/io ] || orbiter_timeout=1800
  orbiter_before='' orbiter_idle=0
  while sleep 1; do
    read -r orbiter_bytes <"/proc/$1/io" || orbiter_bytes=
    [ "$orbiter_bytes" = "$orbiter_before" ] || orbiter_idle=0
    orbiter_before=$orbiter_bytes orbiter_idle=$((orbiter_idle + 1))
    if [ "$orbiter_idle" -gt "$orbiter_timeout" ] || orbiter_is_fenced; then kill -s KILL 0; fi
  done
}

# Passes the input on. If it is cut short, stalls or is overtaken by a newer lease, everything is killed before the
# script sees its end.
orbiter_feed() {
  { dd bs=256k iflag=count_bytes,fullblock count="$orbiter_size" <&4 & } 4<&0
  orbiter_reader=$!
  orbiter_watch_input "$orbiter_reader" >/dev/null &
  wait "$orbiter_reader"
  # SIGPIPE: the script has ended without reading it all.
  if [ $? != 141 ]; then
    read -r orbiter_trailer
    if [ "$orbiter_trailer" != "$orbiter_marker" ] || orbiter_is_fenced; then kill -s KILL 0; fi
  fi
  kill -s KILL $!
}

# Waits for the secret part of the script, if there is one, and for the `#` that follows it as the signal to start.
orbiter_await_start() {
  orbiter_secret=$(timeout --foreground "$orbiter_timeout" \
    dd bs=256k iflag=count_bytes,fullblock count="$((orbiter_secret_size + 1))" 2>/dev/null)
  [ "${#orbiter_secret}" -gt "$orbiter_secret_size" ] || return
  [ "$orbiter_secret_size" = 0 ] || orbiter_script="$orbiter_script
$orbiter_secret"
}

# Runs the script unless something forbids it, and sets $orbiter_status.
orbiter_admit_and_run() {
  if ! orbiter_await_start; then
    orbiter_status=expired
  elif ! orbiter_raise_fence; then
    orbiter_status=unwritable
  elif orbiter_is_fenced; then
    orbiter_status="fenced $orbiter_file"
  elif [ "$orbiter_mode" = exclusive ] && orbiter_is_locked; then
    orbiter_status="locked $(orbiter_describe_lock)"
  else
    if [ "$orbiter_size" = 0 ]; then orbiter_run </dev/null; else orbiter_feed 2>/dev/null | orbiter_run; fi
    orbiter_status=$?
  fi
}

# A lock is a file named after a shell that has it open, so it ends with that shell. True if another shell has one.
orbiter_is_locked() {
  for orbiter_lock in /run/orbiter.lock.*; do
    orbiter_holder=${orbiter_lock##*.}
    # shellcheck disable=SC3013 # Every sh has -ef, and POSIX has since 2024.
    if [ "$orbiter_holder" != $$ ] && [ "/proc/$orbiter_holder/fd/9" -ef "$orbiter_lock" ]; then return 0; fi
  done
  return 1
}

orbiter_read_uptime() {
  IFS=. read -r orbiter_uptime _ </proc/uptime
}

# Prints the age in seconds and the holder of the lock that orbiter_is_locked has just found.
orbiter_describe_lock() {
  if { read -r orbiter_since orbiter_holder <"$orbiter_lock"; } 2>/dev/null && orbiter_read_uptime; then
    printf '%s %s' "$((orbiter_uptime - orbiter_since))" "$orbiter_holder"
  fi
  echo
}

orbiter_run_locked() {
  orbiter_admit_and_run 9>&-
  orbiter_clean_up "/run/orbiter.lock.$$"
  orbiter_mark "$orbiter_status"
}

# Keeps reading after the connection is lost, or the script would die of SIGPIPE.
orbiter_relay() {
  cat 2>/dev/null || cat >/dev/null
}

# orbiter_observe MARKER SCRIPT: for scripts that change nothing. The shell stays for the next one. The script runs in
# the background, so that the shell notices at once when its channel is closed.
orbiter_observe() {
  orbiter_begin "$1" "$2"
  orbiter_mark ''
  (
    trap 'orbiter_mark $?' EXIT
    set -eu
    eval "$orbiter_script"
  ) </dev/null &
  orbiter_probe=$!
}

# orbiter_perform MARKER SCRIPT INPUT_SIZE shared|exclusive TIMEOUT ORB_ID LEASE_NUMBER HOLDER SECRET_SIZE: starts
# only once Orbiter has answered the first marker. So Orbiter knows whether a script may have run, and the shell cannot
# have read the input ahead as commands.
#
# The lock is announced before that marker, and Orbiter answers only while its lease is safe. So the next holder of the
# lease sees every change that may still start, and two shells cannot both find no other lock.
orbiter_perform() {
  orbiter_begin "$1" "$2"
  orbiter_size=$3 orbiter_mode=$4 orbiter_timeout=$5 orbiter_fence=/run/orbiter.lease.$6 orbiter_lease=$7
  orbiter_secret_size=$9
  if [ "$orbiter_mode" = shared ]; then
    orbiter_mark ''
    orbiter_admit_and_run
    orbiter_clean_up
    orbiter_mark "$orbiter_status"
  elif command exec 9>"/run/orbiter.lock.$$"; then
    orbiter_read_uptime && printf '%s %s\n' "$orbiter_uptime" "$8" >&9
    orbiter_mark ''
    { orbiter_run_locked 2>&1 >&3 3>&- | orbiter_relay >&2 3>&-; } 3>&1 | orbiter_relay
  else
    orbiter_mark ''
    orbiter_mark unwritable
  fi
  exit 0
}
