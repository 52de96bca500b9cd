# Limits what comes in. Pods may still call out, as they must for checkpoints in a bucket.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: psrpc
  labels: {app.kubernetes.io/name: psrpc}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: psrpc}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: psrpc}
        - podSelector:
            matchLabels: {psrpc/client: "true"}
        - namespaceSelector:
            matchLabels: {psrpc/client: "true"}
      ports:
        - {port: 7400, protocol: TCP}
        - {port: 7401, protocol: TCP}
    - from:
        - namespaceSelector:
            matchLabels: {psrpc/metrics: "true"}
      ports:
        - {port: 9400, protocol: TCP}
