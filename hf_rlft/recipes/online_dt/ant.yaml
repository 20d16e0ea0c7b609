# The Online Decision Transformer (arXiv 2202.05607) at the paper's size, for a GPU. It has not been run at this size.
# For D4RL's ant-medium-v2 and ant-medium-replay-v2.
# † marks a setting from memory of the paper, which could not be confirmed. Take those as starting points.
#   hf-rlft run online_dt/ant --data ant_medium-v2.hdf5 --output_dir DIR
system: online_dt
seed: 0
data_notes:
  "*-v[0-2].hdf5": D4RL was recorded on older MuJoCo environments, so these scores compare only roughly with the paper's.
prepare:
  # D4RL's Ant has 111 observations, as this one has. Ant-v5 has 105.
  env_id: Ant-v4
  # The last 84 are contact forces, which are all zero in D4RL's data, and so must be here.
  # See https://github.com/Farama-Foundation/D4RL/issues/143.
  env_kwargs: {use_contact_forces: true, contact_force_range: [0, 0]}
stages:
  offline:
    hidden_size: 512
    num_hidden_layers: 4
    num_attention_heads: 4
    dropout: 0.1
    context_length: 20
    eval_context_length: 5  # †
    ordering: false  # †
    return_scale: 0.001
    eval_rtg: 6000  # †
    max_steps: 10000  # †
    <<: &updates
      per_device_train_batch_size: 256
      optim: lamb
      learning_rate: 1e-3  # †
      weight_decay: 1e-4  # †
      # One schedule runs through both stages.
      lr_scheduler_type: constant_with_warmup
      warmup_steps: 10000
      logging_steps: 300
  online:
    <<: *updates
    replay_size: 1000  # †
    online_rtg: 12000  # †
    episodes_per_round: 1
    updates_per_round: 300
    # At most 1,500 rounds, validated every 10. The paper's table is at 200,000 environment steps.
    max_steps: 450000
    eval_strategy: steps
    eval_steps: 3000
    eval_on_start: true
    load_best_model_at_end: false
evaluation:
  episodes: 10
