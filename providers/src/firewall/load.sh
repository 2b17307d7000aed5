# shellcheck shell=sh disable=SC2154
# Loading rules, and going back to the earlier ones. These functions follow places.sh and rollback.sh.

# check_rules TABLE
check_rules() {
  said=$(printf '%s\n' "$1" | nft --check --file - 2>&1) ||
    reject "nft refuses the firewall's rules; $rejection_log on the host says why" "$said"
}

# load_rules TABLE UNIT: also for the next boot.
load_rules() {
  mkdir -p "${rules%/*}" "${link%/*}"
  write_whole "$rules" "$1"
  write_whole "$unit" "$2"
  ln -sf "$unit" "$link"
  nft --file "$rules"
  write_whole "$listed" "$(listing)"
}

# Runs once the files are back. No filter is better than no way in.
restore_rules() {
  if [ ! -e "$rules" ] || ! nft --file "$rules"; then drop_table; fi
  rmdir "${rules%/*}" /etc/orbiter 2>/dev/null || :
}
