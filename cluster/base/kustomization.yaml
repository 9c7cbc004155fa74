# Apply one of the overlays instead of this folder. Without a place for its results, the job refuses to start.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rayjob.yaml]
components: [../settings]
