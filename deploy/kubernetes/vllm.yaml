# An example of the servers. Put your own Deployment in its place, and keep the label, the
# event settings and the names of the container ports.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: vllm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vllm
    spec:
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      containers:
        - name: vllm
          image: vllm-with-kvevents
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args:
            - --port=8000
            - --kv-events-config
            - >-
              {"enable_kv_cache_events": true,
              "endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}
          env:
            - { name: KVEVENTS_SNAPSHOT_ENDPOINT, value: "tcp://*:5757" }
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /health, port: http }
          resources:
            limits: { nvidia.com/gpu: 1 }
