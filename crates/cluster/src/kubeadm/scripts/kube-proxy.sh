# Goes ahead of probe.sh and lib.sh. In nftables mode, kube-proxy empties the chain of an endpoint that went, and
# deletes it at a later sync. If the endpoint comes back before that, some versions, such as 1.34, leave it empty.

# Prints "FAMILY CHAIN HANDLE" for each endpoint's chain that has no rule and that a Service sends connections to.
empty_endpoint_chains() {
  # kube-proxy has a table for each family, but only those of the node's addresses have endpoints.
  case ${NODE_IP-} in '' | *,*) families='ip ip6' ;; *:*) families=ip6 ;; *) families=ip ;; esac
  for family in $families; do
    timeout 2 nft --handle list table $family kube-proxy 2>/dev/null | awk -v family=$family '
      $1 == "}" && opened { handles[opened] = handle }
      { opened = "" }
      $1 == "chain" && $2 ~ /^endpoint-/ { opened = $2; handle = $NF }
      /goto endpoint-/ { gsub(/,/, ""); for (i = 1; i < NF; i++) if ($i == "goto") used[$(i + 1)] = 1 }
      END { for (chain in handles) if (chain in used) print family, chain, handles[chain] }'
  done
}

# A chain in use cannot be deleted. Once it has another name, a new kube-proxy makes it anew and deletes the old one.
# All other rules stay in force meanwhile.
replace_empty_endpoint_chains() {
  chains=$(empty_endpoint_chains)
  [ -n "$chains" ] || return 0
  echo "$chains" | while read -r family chain handle; do
    case $chain in endpoint-renamed-*) ;; *) echo "rename chain $family kube-proxy $chain endpoint-renamed-$handle" ;; esac
  done | nft --file -
  for id in $(running kube-proxy); do k8s_ctr tasks kill "$id"; done
}

