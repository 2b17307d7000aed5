# shellcheck shell=sh disable=SC2154
# Prints a line for each fact, and after an empty line the rules.
[ -d "${rules%/*}" ] || exit 0
echo installed
if [ "$(listing)" = "$(cat "$listed" 2>/dev/null)" ] && [ -e "$link" ]; then echo intact; fi
echo
cat "$rules" 2>/dev/null
