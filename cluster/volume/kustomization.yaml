# Stores the results on a volume. Only the driver writes them, so only the head mounts it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, claim.yaml]
patches:
  - target: {kind: RayJob}
    patch: |
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/-
        value: {name: EVOSEED_OUT, value: /results/run}
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: {name: results, mountPath: /results}
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/volumes/-
        value: {name: results, persistentVolumeClaim: {claimName: evoseed-results}}
