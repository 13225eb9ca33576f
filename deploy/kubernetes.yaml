# Push the Dockerfile's image, and name it and your model below. Then:
#   kubectl create secret generic aserve --from-literal=api-key=KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aserve
spec:
  replicas: 1
  selector:
    matchLabels: {app: aserve}
  template:
    metadata:
      labels: {app: aserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 60  # above the preStop pause plus drain_timeout
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: aserve
          image: aserve:0.1.0
          args: [HuggingFaceTB/SmolLM2-1.7B-Instruct, --log-format, json, --public-metrics]
          env:
            - name: ASERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: aserve, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          # /live answers during downloads, loading and recovery. /health is 503 then, so as a
          # liveness probe it would kill the replies that a recovery is about to resume.
          startupProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 10  # requests wait through a short recovery, so the pod stays listed
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}  # until the Service has stopped sending requests
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache  # weights and compiled kernels. A PersistentVolumeClaim keeps them
          emptyDir: {}
        - name: shm  # MPI and NCCL need more than the default 64 MB
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: aserve
spec:
  selector: {app: aserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
