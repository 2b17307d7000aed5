# shellcheck shell=sh disable=SC2034
# The rules, and the digest of how nft listed them.
rules=/etc/orbiter/firewall/rules.nft
listed=/etc/orbiter/firewall/listed
unit=/etc/systemd/system/orbiter-firewall.service
link=/etc/systemd/system/sysinit.target.wants/orbiter-firewall.service

listing() {
  nft --stateless list table inet orbiter 2>/dev/null | sha256sum
}

# Deleting a table that was just added works whether or not it was there.
drop_table() {
  nft 'add table inet orbiter; delete table inet orbiter'
}
