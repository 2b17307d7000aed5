# Sets the built-in pod network up, now and at every boot. network.sh is stored last, as the probe reads it as done.
receive
require_claim
# firewalld has a table of its own, whose refusal to forward no other rule can overrule.
if [ -d /etc/firewalld ] && ! cmp -s "$sent/firewalld.xml" $firewalld_policy; then
  put $firewalld_policy <"$sent/firewalld.xml"
  reload_firewalld || { rm -f $firewalld_policy && fail "firewalld does not reload; see journalctl -u firewalld"; }
fi
sh "$sent/network.sh"
put /etc/systemd/system/orbiter-pod-network.service <"$sent/network.service"
systemctl enable --quiet orbiter-pod-network
(umask 077 && put /etc/cni/net.d/10-orbiter.conflist <"$sent/bridge.json")
put $state/network.sh <"$sent/network.sh"
