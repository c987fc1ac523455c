apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: serrate
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: serrate}
  endpoints:
    - {port: http, path: /metrics, interval: 15s}
