apiVersion: apps/v1
kind: Deployment
metadata:
  name: serrate
  labels: {app.kubernetes.io/name: serrate}
spec:
  # No `replicas`: each `kubectl apply` would undo the autoscaler's work.
  selector:
    matchLabels: {app.kubernetes.io/name: serrate}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  progressDeadlineSeconds: 1200
  template:
    metadata:
      labels: {app.kubernetes.io/name: serrate}
    spec:
      # A Service named serrate would set SERRATE_PORT=tcp://..., which is one of serrate's own settings.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # At least 3 seconds above the lame-duck period and the drain together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: serrate}
      containers:
        - name: serrate
          image: serrate
          env:
            - {name: SERRATE_GRPC_PORT, value: "8001"}
            # Requests still arrive for a few seconds after SIGTERM, until every node has dropped the endpoint.
            - {name: SERRATE_LAME_DUCK_SECONDS, value: "10"}
            - {name: SERRATE_DRAIN_SECONDS, value: "25"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # Ten minutes for the first load.
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          # Patient, since serrate replaces a hung process itself after 30 seconds.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 9
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: serrate-models, readOnly: true}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
