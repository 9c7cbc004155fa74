# A RayCluster that stays up for `ray job submit`. It is the cluster of the volume overlay, without the job.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../volume]
patches:
  - target: {kind: RayJob}
    options: {allowKindChange: true}
    patch: |
      - {op: move, from: /spec/rayClusterSpec, path: /cluster}
      - {op: remove, path: /spec}
      - {op: move, from: /cluster, path: /spec}
      - {op: replace, path: /kind, value: RayCluster}
