# Headless: its name gives the address of each ready server, for dns+http://vllm-pods:8000.
apiVersion: v1
kind: Service
metadata:
  name: vllm-pods
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: vllm
  ports:
    - { name: http, port: 8000, targetPort: http }
