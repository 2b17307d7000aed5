# The settings that Orbiter gives a new cluster on local machines.
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
patches: {directory: /etc/kubernetes/patches}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.33.4
encryptionAlgorithm: ECDSA-P256
networking: {podSubnet: 10.32.0.0/16}
etcd: {local: {imageTag: 3.5.16-0}}
dns: {imageTag: v1.8.4}
apiServer:
  extraArgs:
    - {name: audit-policy-file, value: /etc/kubernetes/apiserver/audit-policy.yaml}
    - {name: audit-log-path, value: /var/log/kubernetes/audit/audit.log}
    - {name: audit-log-maxage, value: "30"}
    - {name: audit-log-maxbackup, value: "10"}
    - {name: audit-log-maxsize, value: "100"}
    - {name: audit-log-compress, value: "true"}
    - {name: encryption-provider-config, value: /etc/kubernetes/apiserver/encryption.yaml}
    - {name: admission-control-config-file, value: /etc/kubernetes/apiserver/admission.yaml}
    - {name: kubelet-certificate-authority, value: /etc/kubernetes/pki/ca.crt}
    - {name: profiling, value: "false"}
    - name: tls-cipher-suites
      value: "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,\
        TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,\
        TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256"
  extraVolumes:
    - {name: settings, hostPath: /etc/kubernetes/apiserver, mountPath: /etc/kubernetes/apiserver, readOnly: true}
    - {name: audit, hostPath: /var/log/kubernetes/audit, mountPath: /var/log/kubernetes/audit, pathType: DirectoryOrCreate}
controllerManager: {extraArgs: [{name: profiling, value: "false"}]}
scheduler: {extraArgs: [{name: profiling, value: "false"}]}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
failSwapOn: false
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 0%, imagefs.available: 0%, nodefs.inodesFree: 0%}
systemReserved: {cpu: 100m, memory: 2Gi}
serverTLSBootstrap: true
tlsCipherSuites:
  - TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256
  - TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256
  - TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384
  - TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384
  - TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256
  - TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
