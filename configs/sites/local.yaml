# The default site: this machine's CPU, with the store and MLflow's database under K3_HOME.
compute:
  device: cpu
  precision: fp32
