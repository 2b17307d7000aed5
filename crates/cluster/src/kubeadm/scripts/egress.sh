# Goes ahead of probe.sh and lib.sh. The hosts stage writes the proxy and the CAs, and containerd reads the node's copy.
egress_now() { cat /etc/orbiter/containerd.env /etc/orbiter/trusted-cas.pem 2>/dev/null || true; }

egress_is_stale() {
  known=/var/lib/orbiter/kubernetes/egress
  [ -s $known ] || [ -s /etc/orbiter/containerd.env ] || [ -s /etc/orbiter/trusted-cas.pem ] || return 1
  [ -e $known ] || known=/dev/null
  ! egress_now | cmp -s - $known
}

