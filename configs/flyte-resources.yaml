# Flyte refuses a task that asks for more than 2 CPUs, 1Gi or one GPU. These limits admit the largest
# container of the site `cluster`. They reserve nothing: each task asks for its own size.
#
#   flytectl update task-resource-attribute --attrFile configs/flyte-resources.yaml
project: k3
domain: development
defaults: {cpu: "1", memory: 4Gi}
limits: {cpu: "96", memory: 1Ti, gpu: "8", ephemeral_storage: 2Ti}
