apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvevents-exporter
spec:
  # A second exporter of the same servers would double every sum, even during a rollout.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels:
      app.kubernetes.io/name: kvevents-exporter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvevents-exporter
        kvevents/subscriber: "true"
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9557"
    spec:
      automountServiceAccountToken: false
      containers:
        - name: exporter
          image: vllm-kvevents
          args: [export, "dns+http://vllm-pods:8000", --host=0.0.0.0, --port=9557]
          ports:
            - { name: metrics, containerPort: 9557 }
          # It is healthy while it keeps reading, whatever the servers do.
          readinessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 10
          # Enough for about five million resident blocks. See docs/performance.md for sizing.
          resources:
            requests: { cpu: 250m, memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
---
apiVersion: v1
kind: Service
metadata:
  name: kvevents-exporter
  labels:
    app.kubernetes.io/name: kvevents-exporter
spec:
  selector:
    app.kubernetes.io/name: kvevents-exporter
  ports:
    - { name: metrics, port: 9557, targetPort: metrics }
