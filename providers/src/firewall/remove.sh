# shellcheck shell=sh disable=SC2154
# Removes our table and all that would bring it back. The folder goes last, as it says that there is work left.
if [ -e "$unit" ]; then
  systemctl --quiet disable --now orbiter-firewall.service
  rm "$unit"
  systemctl daemon-reload
fi
if command -v nft >/dev/null; then drop_table; fi
rm -rf "${rules%/*}"
rmdir /etc/orbiter 2>/dev/null || true
