apiVersion: apps/v1
kind: Deployment
metadata:
  name: serrate
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: serrate
          env:
            # A pod that can't use its GPU fails, and does not serve slowly from the CPU.
            - {name: SERRATE_DEVICE, value: cuda}
          # The cores are for the fronts, which decode requests.
          resources:
            limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
