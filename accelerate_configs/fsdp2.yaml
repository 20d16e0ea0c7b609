# The LM's weights, gradients and optimiser state are sharded. The weights are gathered once for each batch of
# rollouts, if they fit.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  # A node's processes share one copy of the base model without it, and it would leave reward models empty.
  fsdp_cpu_ram_efficient_loading: false
