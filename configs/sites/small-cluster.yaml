# The least that a Flyte cluster must have: pods of two cores, no GPU and no Kubeflow. Extend it with
# your own addresses and image, as docs/cluster.md shows. It has never run on a cluster.
extends: local

# A pod sees all of its node's cores, and may use only its own.
compute: {threads: 2}

store: s3://<your-bucket>/k3
mlflow: https://mlflow.example.invalid

flyte:
  data: &pod {image: "registry.example.invalid/k3-data:0.1.0", cpu: 2, memory: 4Gi}
  training: *pod
  sampling: *pod
  secrets:
    - {variable: AWS_ACCESS_KEY_ID, group: k3-store, key: access-key-id}
    - {variable: AWS_SECRET_ACCESS_KEY, group: k3-store, key: secret-access-key}
