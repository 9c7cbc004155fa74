apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: evoseed-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
