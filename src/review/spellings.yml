kind: Orb
name: test
providers:
  dc:
    kind: StaticProvider
    spec:
      firewall: {sshFrom: 203.0.113.7}
      pools: {cp: {machines: [{name: a, address: 127.0.0.1, rebootAfter: 2027-01-10T04:00:00Z}]}}
clusters:
  main:
    kind: KubernetesCluster
    spec:
      version: 1.34.3
      controlPlane: {provider: dc, pool: cp, nodes: 1, labels: {ssd: true}}
      hardening: true
      kubelet: {failSwapOn: false}
      replaceUnhealthyAfter: 7d
      rotateAfter: 2027-01-10T02:00:00Z
