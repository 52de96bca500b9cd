# Admits readers, and not the training cluster or its clients.
# Pods may still call out, as they must for checkpoints in a bucket.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: psrpc-follower
  labels: {app.kubernetes.io/name: psrpc-follower}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: psrpc-follower}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: psrpc-follower}
        - podSelector:
            matchLabels: {psrpc/reader: "true"}
        - namespaceSelector:
            matchLabels: {psrpc/reader: "true"}
      ports:
        - {port: 7400, protocol: TCP}
        - {port: 7401, protocol: TCP}
    - from:
        - namespaceSelector:
            matchLabels: {psrpc/metrics: "true"}
      ports:
        - {port: 9400, protocol: TCP}
