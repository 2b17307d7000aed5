# shellcheck shell=sh disable=SC2034
# Builds tables like kube-proxy's. Of the two empty chains in each, only that of the API server is in use.
for family in ip ip6; do
  nft --file - <<RULES
table $family kube-proxy {
  chain endpoint-AAAA-default/kubernetes/tcp/https__192.0.2.1/6443 {
  }
  chain endpoint-BBBB-default/kubernetes/tcp/https__192.0.2.2/6443 {
    accept
  }
  chain endpoint-CCCC-default/gone/tcp/http__192.0.2.3/80 {
  }
  chain service-DDDD-default/kubernetes/tcp/https {
    numgen random mod 2 vmap {
      0 : goto endpoint-AAAA-default/kubernetes/tcp/https__192.0.2.1/6443,
      1 : goto endpoint-BBBB-default/kubernetes/tcp/https__192.0.2.2/6443
    }
  }
}
RULES
done
running() { echo "$1"; }
k8s_ctr() { echo "$*"; }

for address in 192.0.2.9 2001:db8::9; do (NODE_IP=$address && empty_endpoint_chains | cut -d ' ' -f 1); done
empty_endpoint_chains
replace_empty_endpoint_chains
empty_endpoint_chains
# The step is repeated if kube-proxy has not started anew.
replace_empty_endpoint_chains
for family in ip ip6; do nft flush chain $family kube-proxy service-DDDD-default/kubernetes/tcp/https; done
replace_empty_endpoint_chains
echo mended
