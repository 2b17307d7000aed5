apiVersion: v1
kind: Namespace
metadata:
  name: orbiter
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
# Two, on different nodes: when one drains its own node, the other takes the lease and carries on.
apiVersion: apps/v1
kind: Deployment
metadata: {name: orbiter}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: orbiter}
  template:
    metadata:
      labels: {app: orbiter}
    spec:
      # Orbiter signs its own certificate with the stored CA.
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-cluster-critical
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: orbiter}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: orbiter
          image: registry.example.org/orbiter:0.2.0
          envFrom:
            - secretRef: {name: settings}
          env:
            - {name: ORBITER_IDENTITY, value: /etc/orbiter/identity.txt}
            - {name: ORBITER_GIT_KEY, value: /etc/orbiter/deploy-key}
            - {name: ORBITER_GIT_KNOWN_HOSTS, value: /etc/orbiter/known_hosts}
            - {name: ORBITER_LISTEN, value: "0.0.0.0:8470"}
          ports:
            - {name: http, containerPort: 8470}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/orbiter}
            - {name: home, mountPath: /var/lib/orbiter-daemon}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: keys, defaultMode: 0400}
        - {name: home, emptyDir: {}}
        - name: tmp
          emptyDir: {medium: Memory}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: orbiter}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: orbiter}
