# Needs the Prometheus Operator, and the Prometheus adapter with the rule in adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service-monitor.yaml
  - autoscaler.yaml
