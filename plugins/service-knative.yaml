---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: news
  annotations:
    serving.kserve.io/deploymentMode: Knative
spec:
  predictor:
    minReplicas: 0
    maxReplicas: 4
    scaleMetric: concurrency
    scaleTarget: 32
    timeout: 65
    enableServiceLinks: false
    model:
      runtime: surehand
      modelFormat:
        name: surehand
      protocolVersion: v1
      storageUri: s3://models/news
      env:
        - name: SUREHAND_TIMEOUT
          value: "60"
        - name: SUREHAND_CHUNK_TIMEOUT
          value: "15.0"
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop:
            - ALL
        seccompProfile:
          type: RuntimeDefault
      resources:
        requests:
          cpu: "2"
          memory: "4Gi"
        limits:
          cpu: "2"
          memory: "4Gi"
      ports:
        - name: http1
          containerPort: 8080
          protocol: TCP
      startupProbe:
        httpGet:
          path: /v2/health/live
          port: 8080
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 300
      readinessProbe:
        httpGet:
          path: /v2/health/ready
          port: 8080
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 3
      livenessProbe:
        httpGet:
          path: /v2/health/live
          port: 8080
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
