# Four nodes of eight H100s, under Flyte. Extend it with your own addresses, images and secrets:
# docs/cluster.md goes through them. It has been packaged, and never run on a cluster.
extends: node

compute:
  parallel: {data: 4, nodes: 4}
  checkpoint_seconds: 900
  engine: {name: vllm, vllm: {gpu_memory: 0.3}}

hardware: {network_gb_per_second: 40}

store: s3://<your-bucket>/k3
mlflow: https://mlflow.example.invalid

flyte:
  data: {image: "registry.example.invalid/k3-data:0.1.0", cpu: 32, memory: 256Gi, disk: 2Ti}
  training: &node
    image: registry.example.invalid/k3-training:0.1.0
    cpu: 96
    memory: 1Ti
    disk: 2Ti
    timeout_hours: 336
  on_policy: &sampler {<<: *node, image: "registry.example.invalid/k3-serving:0.1.0"}
  sampling: *sampler
  secrets:
    - {variable: AWS_ACCESS_KEY_ID, group: k3-store, key: access-key-id}
    - {variable: AWS_SECRET_ACCESS_KEY, group: k3-store, key: secret-access-key}
    - {variable: MLFLOW_TRACKING_TOKEN, group: k3-mlflow, key: token}
