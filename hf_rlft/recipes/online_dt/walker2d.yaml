# The Online Decision Transformer (arXiv 2202.05607) at the paper's size, for a GPU. It has not been run at this size.
# For D4RL's walker2d-medium-v2 and walker2d-medium-replay-v2.
# † marks a setting from memory of the paper. The rates, lengths and returns agree with a third party's scripts.
#   hf-rlft run online_dt/walker2d --data walker2d_medium-v2.hdf5 --output_dir DIR
system: online_dt
seed: 0
data_notes:
  "*-v[0-2].hdf5": D4RL was recorded on older MuJoCo environments, so these scores compare only roughly with the paper's.
prepare:
  env_id: Walker2d-v5
stages:
  offline:
    hidden_size: 512
    num_hidden_layers: 4
    num_attention_heads: 4
    dropout: 0.1
    context_length: 20
    eval_context_length: 5
    ordering: false  # †
    return_scale: 0.001
    eval_rtg: 5000
    max_steps: 10000
    <<: &updates
      per_device_train_batch_size: 256
      optim: lamb
      learning_rate: 1e-3
      weight_decay: 1e-3
      # One schedule runs through both stages.
      lr_scheduler_type: constant_with_warmup
      warmup_steps: 10000
      logging_steps: 300
  online:
    <<: *updates
    replay_size: 1000  # †
    online_rtg: 10000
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
