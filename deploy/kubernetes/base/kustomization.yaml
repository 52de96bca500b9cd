# Needs a Secret named psrpc-token, with the key "token".
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - storage.yaml
  - scheduler.yaml
  - server.yaml
  - worker.yaml
  - network-policy.yaml
