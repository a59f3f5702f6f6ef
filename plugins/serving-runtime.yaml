---
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: surehand
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - name: surehand
      version: "1"
      autoSelect: true
    - name: pytorch
      version: "1"
      autoSelect: false
  protocolVersions:
    - v1
    - v2
    - grpc-v2
  containers:
    - name: kserve-container
      image: registry.example.com/surehand:cpu
      command:
        - surehand
        - serve
      args:
        - /mnt/models
        - --host=0.0.0.0
        - --port=8080
        - --grpc-port=8081
        - "--name={{.Name}}"
      env:
        - name: SUREHAND_LOG_FORMAT
          value: json
        - name: TS_SERVICE_ENVELOPE
          value: auto
      resources:
        requests:
          cpu: "2"
          memory: "4Gi"
        limits:
          cpu: "2"
          memory: "4Gi"
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8080
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 3
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop:
            - ALL
        seccompProfile:
          type: RuntimeDefault
