# Events carry users' prompts as token ids, and their sockets have no authentication. Each range
# has room for 100 data-parallel ranks.
#
# Once a policy selects a pod, all that no policy allows is refused. Add any other port that your
# servers use, such as those for tensor parallelism across pods or for KV transfer.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm-event-ports
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: vllm
  policyTypes: [Ingress]
  ingress:
    - ports:
        - { protocol: TCP, port: 8000 }
    # The engine's live, replay and snapshot sockets.
    - from:
        - podSelector:
            matchLabels: { kvevents/subscriber: "true" }
      ports:
        - { protocol: TCP, port: 5557, endPort: 5856 }
    # The relay's live and replay sockets.
    - from:
        - podSelector:
            matchLabels: { kvevents/router: "true" }
      ports:
        - { protocol: TCP, port: 6557, endPort: 6756 }
