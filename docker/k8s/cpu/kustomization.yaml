apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
components:
  - ../autoscaling
images:
  - {name: serrate, newTag: cpu}
patches:
  - path: deployment.yaml
