# kubectl apply -k deploy/kubernetes -n NAMESPACE
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - vllm.yaml
  - service.yaml
  - exporter.yaml
  - recorder.yaml
  - network-policy.yaml
patches:
  - path: relay-sidecar.yaml # leave it out if no router reads the events
# Point these at your registry. Neither image is published.
images:
  - name: vllm-kvevents # from deploy/Dockerfile
    newTag: 0.3.0
  - name: vllm-with-kvevents # your vLLM image, after `pip install` of this package
    newTag: latest
