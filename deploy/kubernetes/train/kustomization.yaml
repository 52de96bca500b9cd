apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: psrpc
resources:
  - job.yaml
images:
  - name: psrpc
    newName: psrpc
    newTag: local
