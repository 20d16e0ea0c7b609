# The LM's weights, gradients and optimiser state are sharded, so the fast path falls back.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  # Every process needs the base model's rows, to start the new tokens' from.
  fsdp_cpu_ram_efficient_loading: false
