# Runs the demo on CPU workers. It tests a new cluster, and needs no GPU and no download.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../volume]
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: python /app/jobs/full_grid.py --job demo --set runtime.device=cpu
      - op: replace
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/0/value
        value: /results/demo
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas
        value: 2
      - op: remove
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
        value: {requests: {cpu: "2", memory: 4Gi}, limits: {cpu: "2", memory: 4Gi}}
