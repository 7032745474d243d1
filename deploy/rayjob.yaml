# One conversion, on a cluster that lives only as long as the job.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: reshard-convert
spec:
  entrypoint: python -m reshard run /etc/reshard/convert.yaml
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  activeDeadlineSeconds: 14400
  # A retry gets a new cluster, and resumes the job.
  backoffLimit: 2
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: false
    authOptions: {mode: token}
    headGroupSpec:
      # The head plans and commits, and moves no weights.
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
      # For `device: cuda`, raise the replicas and build the image on the GPU base.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        template:
          spec:
            serviceAccountName: reshard
            containers:
              - name: worker
                image: reshard:0.1.0-gpu
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
