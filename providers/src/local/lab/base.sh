#!/bin/sh
# Builds the machines' base system in the folder $1. Any change to this file makes a new base.
set -eu
umask 022
base=$1

mmdebstrap --variant=minbase \
  --include=systemd,systemd-sysv,dbus,openssh-server,sudo,procps,curl \
  --include=iproute2,iptables,nftables,conntrack,ethtool,socat,keepalived,haproxy \
  --include=containerd,runc,containernetworking-plugins \
  SUITE "$base"

cd "$base"
# Each machine gets its own identity, and no resolver.
rm -f etc/ssh/ssh_host_* etc/machine-id var/lib/dbus/machine-id etc/hostname etc/resolv.conf
: >etc/resolv.conf
find dev -mindepth 1 -delete

# These run only once the tree asks for them.
for unit in containerd haproxy keepalived; do
  rm -f "etc/systemd/system/multi-user.target.wants/$unit.service"
done
# These need real hardware, real root or the internet.
for unit in apt-daily.timer apt-daily-upgrade.timer console-getty.service e2scrub_all.timer e2scrub_reap.service \
  fstrim.timer getty.target sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount \
  systemd-journald-audit.socket systemd-modules-load.service; do
  ln -sf /dev/null "etc/systemd/system/$unit"
done
# Generators run at each boot and each daemon-reload. These only look for disks, consoles and the kernel's options.
mkdir -p etc/systemd/system-generators
for generator in cryptsetup debug getty gpt-auto hibernate-resume integritysetup run system-update veritysetup; do
  ln -sf /dev/null "etc/systemd/system-generators/systemd-$generator-generator"
done
# Containers do not stop at shutdown, which would hold up each reboot for 90 s.
mkdir -p etc/systemd/system.conf.d
printf '[Manager]\nDefaultTimeoutStopSec=5s\n' >etc/systemd/system.conf.d/local-machine.conf
