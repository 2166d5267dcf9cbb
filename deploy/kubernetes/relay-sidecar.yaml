# Gives routers an exact feed on port 6557 of each server's pod. docs/routers.md has the flags
# that each router needs. It has no probe, because it listens only once the engine is up.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  template:
    spec:
      containers:
        - name: vllm # this keeps it the pod's first container
        - name: relay
          image: vllm-kvevents
          args:
            - relay
            - http://127.0.0.1:8000
            - --publish=tcp://*:6557
            - --serve-replay=tcp://*:6657
          ports:
            - { name: relay, containerPort: 6557 }
            - { name: relay-replay, containerPort: 6657 }
          resources:
            requests: { cpu: 100m, memory: 1Gi }
            limits: { cpu: "1", memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
