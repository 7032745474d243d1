# The job files that the other manifests mount at /etc/reshard.
apiVersion: v1
kind: ConfigMap
metadata:
  name: reshard-jobs
data:
  convert.yaml: |
    source: s3://example-runs/llama/checkpoint-1000
    outputs:
      - {destination: s3://example-models/llama-tp2, tp: 2, dtype: bf16}
  nightly.yaml: |
    source: s3://example-runs/llama
    export: {keep: 7, max_age: 36h}
    outputs:
      - {destination: s3://example-models/hf, dtype: bf16}
      - {destination: s3://example-models/vllm-tp2, to: vllm, tp: 2, dtype: bf16}
---
# Bind this account to a cloud identity that has the rights in policies/. No key goes into a job.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: reshard
