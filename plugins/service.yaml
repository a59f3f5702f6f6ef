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
    maxReplicas: 4
    scaleMetric: cpu
    scaleTarget: 70
    timeout: 605
    enableServiceLinks: false
    terminationGracePeriodSeconds: 615
    securityContext:
      seccompProfile:
        type: RuntimeDefault
    volumes:
      - name: tmp
        emptyDir: {}
    model:
      runtime: surehand
      modelFormat:
        name: surehand
      protocolVersion: v1
      storageUri: s3://models/news
      env:
        - name: SUREHAND_TIMEOUT
          value: "600"
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop:
            - ALL
        seccompProfile:
          type: RuntimeDefault
        readOnlyRootFilesystem: true
      resources:
        requests:
          cpu: "2"
          memory: "4Gi"
        limits:
          cpu: "2"
          memory: "4Gi"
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
            seconds: 5
      volumeMounts:
        - name: tmp
          mountPath: /tmp
