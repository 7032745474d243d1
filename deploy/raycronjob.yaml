# A nightly export, on a new cluster each night. The operator needs the RayCronJob feature gate.
# Runs may overlap, which an export allows.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: reshard-nightly
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  jobTemplate:
    entrypoint: python -m reshard run /etc/reshard/nightly.yaml
    shutdownAfterJobFinishes: true
    ttlSecondsAfterFinished: 300
    activeDeadlineSeconds: 14400
    backoffLimit: 1
    rayClusterSpec:
      rayVersion: "2.61.0"
      authOptions: {mode: token}
      headGroupSpec:
        rayStartParams: {num-cpus: "0"}
        template:
          spec:
            serviceAccountName: reshard
            containers:
              - name: head
                image: reshard:0.1.0
                resources:
                  requests: {cpu: "2", memory: 6Gi}
                  limits: {memory: 6Gi}
                volumeMounts: [{name: jobs, mountPath: /etc/reshard}]
            volumes: [{name: jobs, configMap: {name: reshard-jobs}}]
      workerGroupSpecs:
        - groupName: cpu
          replicas: 4
          minReplicas: 0
          maxReplicas: 16
          template:
            spec:
              serviceAccountName: reshard
              containers:
                - name: worker
                  image: reshard:0.1.0
                  resources:
                    requests: {cpu: "4", memory: 12Gi}
                    limits: {cpu: "4", memory: 12Gi}
