#!/bin/sh
# Prints what sshd and sudo have said last.
journalctl -q --no-pager -n 20 -t sshd -t sshd-session -t sudo 2>/dev/null ||
  tail -q -n 20 /var/log/auth.log /var/log/secure 2>/dev/null || :
