# Stores the results on S3. The Secret evoseed-s3 holds EVOSEED_OUT and the AWS_* variables. Only the head gets it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: {kind: RayJob}
    patch: |
      - op: add
        path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/envFrom
        value: [{secretRef: {name: evoseed-s3}}]
