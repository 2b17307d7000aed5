spec:
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          # A node that is cordoned, down or reserved for others does not count, so no pod waits for it.
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels: {k8s-app: kube-dns}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: coredns
          # By default a pod that misses its first probe waits 10 s for the next. The 30 s until it is unready stay.
          readinessProbe: {periodSeconds: 1, failureThreshold: 30}
