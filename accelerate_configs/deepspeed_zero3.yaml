# The LM's weights are sharded too. They are gathered once for each batch of rollouts, if they fit.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
deepspeed_config:
  deepspeed_multinode_launcher: standard
  zero_stage: 3
  offload_optimizer_device: none
  offload_param_device: none
  # The trainers shard a model one weight at a time without it.
  zero3_init_flag: false
  zero3_save_16bit_model: true
