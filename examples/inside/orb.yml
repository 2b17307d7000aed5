# The daemon runs in the cluster that it manages. docs/guides/daemon.md tells how to set it up.
kind: Orb
name: prod

providers:
  dc:
    kind: StaticProvider
    spec:
      ssh: {user: root, key: {secret: ssh-key}}
      pools:
        masters: {machines: [{name: cp1, address: 203.0.113.11}]}
        workers: {machines: [{name: w1, address: 203.0.113.21}]}

clusters:
  main:
    kind: KubernetesCluster
    spec:
      version: 1.37.3
      controlPlane: {provider: dc, pool: masters}
      workers: [{provider: dc, pool: workers}]
      backup:                           # the default folder would be lost with the daemon's pod
        s3:
          endpoint: https://s3.example.org
          bucket: backups
          accessKey: {secret: s3-access-key}
          secretKey: {secret: s3-secret-key}
      artifacts:
        images: ["registry.example.org/orbiter:0.2.0"]
    workloads:
      orbiter:
        kind: Manifests
        spec:
          path: daemon.yml
          namespace: orbiter
          secrets:
            settings:
              ORBITER_REPO: git@git.example.org:ops/fleet.git
              ORBITER_STATUS_TOKEN: {secret: status-token}
            keys:
              identity.txt: {secret: identity}
              deploy-key: {secret: deploy-key}
              known_hosts: {secret: git-known-hosts}
