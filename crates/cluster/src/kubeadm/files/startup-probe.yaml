# kubeadm's own probe first runs after 10 to 20 s, and a pod is not Ready before that. The 250 s for a start stay.
spec:
  containers:
    - name: $POD
      startupProbe: {initialDelaySeconds: 2, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 125}
