# A Kubernetes cluster of three nodes on this computer, and an app on it. Each machine
# has its own systemd, sshd and address, in Linux namespaces.
kind: Orb
name: {{ name }}

providers:
  local:
    kind: LocalProvider
    spec:
      pools:
        masters: {}
        workers:
          host:
            files:
              /etc/motd: {content: "managed by orbiter\n"}
              # A bad change to try. It locks Orbiter out, so it stops at one machine and is undone there.
              # /etc/ssh/sshd_config.d/lock.conf: {content: "AllowUsers nobody\n"}

clusters:
  main:
    kind: KubernetesCluster
    spec:
      version: {{ version }}
      controlPlane: {provider: local, pool: masters, nodes: 1}
      workers:
        - {provider: local, pool: workers, nodes: 2}
      artifacts:
        source: {{ source }}
        # Built on this computer from Debian's packages, so that no registry is needed.
        images:
          - {name: "localhost/tools:1", packages: [busybox]}
    workloads:
      hello:
        kind: App
        spec:
          replicas: 2
          service: {type: NodePort}
          runtime:
            image: localhost/tools:1
            port: 8080
            command:
              - sh
              - -c
              - |
                echo "Hello from $HOSTNAME" >/tmp/index.html
                trap exit TERM
                httpd -f -p 8080 -h /tmp &
                wait
