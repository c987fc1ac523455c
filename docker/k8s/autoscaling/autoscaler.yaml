apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: serrate
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: serrate}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: {name: serrate_queue_milliseconds}
        target: {type: AverageValue, averageValue: "10"}
  # Queue time leaps near saturation and collapses below it, so its ratio to the target overstates both moves.
  behavior:
    scaleUp:
      policies:
        - {type: Percent, value: 50, periodSeconds: 60}
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
