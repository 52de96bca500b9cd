# Every server writes its own part of a checkpoint, and may read any other's.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: psrpc-checkpoints
  labels: {app.kubernetes.io/name: psrpc}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
# Training files and saved models. Jobs and workers see it at the same path.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: psrpc-data
  labels: {app.kubernetes.io/name: psrpc}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
