---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: news
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 1
    timeout: 605
    enableServiceLinks: false
    terminationGracePeriodSeconds: 35
    securityContext:
      seccompProfile:
        type: RuntimeDefault
    model:
      runtime: kserve-torchserve
      modelFormat:
        name: pytorch
      protocolVersion: v1
      storageUri: s3://models/news
      image: pytorch/torchserve-kfs:0.12.0
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop:
            - ALL
        seccompProfile:
          type: RuntimeDefault
        runAsUser: 1000
      resources:
        requests:
          cpu: "1"
          memory: "2Gi"
        limits:
          cpu: "1"
          memory: "2Gi"
      ports:
        - name: http
          containerPort: 8080
          protocol: TCP
        - name: grpc
          containerPort: 8081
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
      lifecycle:
        preStop:
          sleep:
            seconds: 30
