# Keeps a week of events. Make its key first, and give the same one to every other recorder:
#
#     kubectl create secret generic kvevents-recording-key --from-literal=key=$(openssl rand -hex 32)
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvevents-recorder
spec:
  # Two recorders cannot share a folder, even during a rollout.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels:
      app.kubernetes.io/name: kvevents-recorder
  template:
    metadata:
      labels:
        app.kubernetes.io/name: kvevents-recorder
        kvevents/subscriber: "true"
    spec:
      automountServiceAccountToken: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch # or each start would open the files to that group
      containers:
        - name: recorder
          image: vllm-kvevents
          args:
            - record
            - dns+http://vllm-pods:8000
            - --output=/data/events/
            - --keep-for=7d
            - --keep-size=18GiB
          env:
            - name: KVEVENTS_RECORDING_KEY
              valueFrom:
                secretKeyRef: { name: kvevents-recording-key, key: key }
          volumeMounts:
            - { name: data, mountPath: /data }
          resources:
            requests: { cpu: 250m, memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: kvevents-recordings }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: kvevents-recordings
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 20Gi }
