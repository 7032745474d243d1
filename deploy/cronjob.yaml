# A nightly export, submitted to a standing Ray cluster. It needs no feature gate, and no access to the buckets.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: reshard-nightly
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 14400
      # Bad input and a stale run are not helped by a retry.
      podFailurePolicy:
        rules:
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3]}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: submit
              image: reshard:0.1.0
              command: [python, -m, reshard, submit, --address, "http://ray-head-svc:8265", run, /etc/reshard/nightly.yaml]
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: ray, key: auth_token}}
              resources:
                requests: {cpu: 200m, memory: 512Mi}
              volumeMounts: [{name: jobs, mountPath: /etc/reshard}]
          volumes: [{name: jobs, configMap: {name: reshard-jobs}}]
