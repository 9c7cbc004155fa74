apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: evoseed
spec:
  # Each overlay sets the run folder in the head's EVOSEED_OUT. It never changes, so a retry resumes the run.
  entrypoint: python /app/jobs/full_grid.py --job paper --set runtime.device=cuda
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "20"
  backoffLimit: 10
  preRunningDeadlineSeconds: 1800
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: from-settings
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # keeps the actors off the head
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: ray-head
              image: from-settings
              env: []
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - name: cache  # the head downloads the weights once, and the workers copy them from it
              emptyDir: {sizeLimit: 30Gi}
    workerGroupSpecs:
      - groupName: workers
        # KubeRay submits the job only when all desired workers run. Starting from 0, a missing GPU cannot block it.
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: from-settings
                resources:  # a worker runs pycma in eight threads
                  requests: {cpu: "8", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            volumes:
              - name: cache  # the worker's copy of the weights, and its compiled kernels
                emptyDir: {sizeLimit: 30Gi}
