apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: evoseed-settings
    envs: [settings.env]
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
replacements:
  - source: {kind: ConfigMap, name: evoseed-settings, fieldPath: data.RAY_VERSION}
    targets:
      - select: {kind: RayJob}
        fieldPaths: [spec.rayClusterSpec.rayVersion]
  - source: {kind: ConfigMap, name: evoseed-settings, fieldPath: data.IMAGE}
    targets:
      - select: {kind: RayJob}
        fieldPaths:
          - spec.rayClusterSpec.headGroupSpec.template.spec.containers.0.image
          - spec.rayClusterSpec.workerGroupSpecs.*.template.spec.containers.0.image
