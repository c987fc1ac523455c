apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: serrate
spec:
  maxUnavailable: 1
  # A pod that can't load its model must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: serrate}
