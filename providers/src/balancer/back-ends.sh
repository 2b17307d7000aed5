#!/bin/sh
# Prints for each back end: the endpoint, the machine, its state, the seconds since that changed, and its last check.
[ -S /run/orbiter-haproxy.sock ] || exit 0
echo 'show stat -1 4 -1' | socat -t 2 -T 2 - UNIX-CONNECT:/run/orbiter-haproxy.sock 2>/dev/null | cut -d, -f1,2,18,24,37
