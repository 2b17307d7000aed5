#!/bin/sh
# Prints the IPv4 addresses, and then the name of each interface.
ip -o -4 address show 2>/dev/null
for link in /sys/class/net/*; do echo "${link##*/}"; done
