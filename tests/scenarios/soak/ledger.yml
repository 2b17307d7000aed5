apiVersion: v1
kind: ConfigMap
metadata: {name: ledger}
data:
  append: |
    #!/bin/sh
    echo "$QUERY_STRING" >>/data/records && printf 'Content-Type: text/plain\r\n\r\n%s\n' "$QUERY_STRING"
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: ledger}
spec:
  selector: {matchLabels: {app: ledger}}
  template:
    metadata: {labels: {app: ledger, release: first}}
    spec:
      terminationGracePeriodSeconds: 1
      securityContext: {runAsUser: 1000}
      containers:
        - name: ledger
          image: localhost/tools:1
          command: [sh, -c, "exec httpd -f -p 8080 -h /www"]
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, timeoutSeconds: 5}
          volumeMounts: [{name: data, mountPath: /data}, {name: scripts, mountPath: /www/cgi-bin}]
      volumes: [{name: scripts, configMap: {name: ledger, defaultMode: 365}}] # r-xr-xr-x
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: ledger}
spec: {type: LoadBalancer, selector: {app: ledger}, ports: [{port: 80, targetPort: 8080}]}
