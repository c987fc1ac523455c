apiVersion: apps/v1
kind: Deployment
metadata:
  name: serrate
spec:
  template:
    spec:
      containers:
        - name: serrate
          env:
            - {name: SERRATE_DEVICE, value: cpu}
          # Workers and threads follow the CPU limit. Without one they would follow the node's cores.
          resources:
            limits: {cpu: "4", memory: 8Gi}
