# shellcheck shell=sh disable=SC2154
# Saves the end of what $script prints as the log of the attempt $id, and keeps the logs of the last five attempts.
umask 077
timeout 15 sh -c "$script" 2>&1 | tail -n 12 | cut -c -400 >"$prefix$id"
# shellcheck disable=SC2012 # The names are our own.
ls -t -- "$prefix"* | tail -n +6 | xargs -r rm -f --
