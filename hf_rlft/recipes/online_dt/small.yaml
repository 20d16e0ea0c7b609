# A small Online Decision Transformer for Hopper, sized for a CPU and a few hundred logged episodes.
#   hf-rlft run online_dt/small --data PATH --output_dir DIR
system: online_dt
seed: 0
note: >-
  This recipe was tuned on Hopper-v5 data that is not D4RL's and is easier to improve on, so its scores do not compare
  with the paper's. `further_offline` makes as many updates as `online`, without acting.
stages:
  offline:
    hidden_size: 64
    num_hidden_layers: 2
    num_attention_heads: 2
    dropout: 0
    context_length: 4
    return_scale: 0.001
    eval_rtg: 3600
    max_steps: 1500
    per_device_train_batch_size: 128
    learning_rate: 2e-3
    lr_scheduler_type: cosine_with_min_lr
    lr_scheduler_kwargs: {min_lr_rate: 0.15}
    weight_decay: 5e-4
    logging_steps: 75
  further_offline: &after_offline
    # The good gait mostly comes within 1,200 updates, but has taken 1,875.
    max_steps: 3000
    per_device_train_batch_size: 128
    learning_rate: 5e-4
    lr_scheduler_type: constant
    weight_decay: 5e-4
    logging_steps: 75
    eval_strategy: steps
    eval_steps: 375
  online:
    <<: *after_offline
    eval_on_start: true
    # Small, so that the policy's own episodes replace the logged ones within the run.
    replay_size: 40
    episodes_per_round: 4
    updates_per_round: 75
    online_rtg: 7200
evaluation:
  episodes: 30
