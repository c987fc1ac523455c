apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: serrate
spec:
  supportedModelFormats:
    - {name: torch-export, autoSelect: true}
  protocolVersions: [v2, grpc-v2]
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  containers:
    - name: kserve-container
      image: serrate
      # Callers use the InferenceService's name, and serrate names a model after its folder. A link makes them agree.
      command:
        - tini
        - -s
        - --
        - sh
        - -c
        - ln -sfn /mnt/models "/models/$MODEL_NAME" && exec serrate serve /models "$@"
        - sh
      env:
        - {name: MODEL_NAME, value: "{{.Name}}"}
        # This also wins over the SERRATE_PORT=tcp://... that a Service named serrate would set.
        - {name: SERRATE_PORT, value: "8080"}
        - {name: SERRATE_GRPC_PORT, value: "9000"}
        # They fit the default grace period of 30 seconds.
        - {name: SERRATE_LAME_DUCK_SECONDS, value: "10"}
        - {name: SERRATE_DRAIN_SECONDS, value: "15"}
      # No `ports`: Knative allows only one. That is 8080, unless the InferenceService names gRPC's.
      readinessProbe:
        httpGet: {path: /health/ready, port: 8080}
        periodSeconds: 3
        timeoutSeconds: 3
      resources:
        limits: {cpu: "4", memory: 8Gi}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: links, mountPath: /models}
        - {name: cache, mountPath: /cache}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: links, emptyDir: {}}
    - {name: cache, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
