# A small Online Decision Transformer for any Gymnasium task, sized for a CPU and a few hundred logged episodes.
# The returns to ask for, their scale, the entropy target and the kind of action head come from the data.
#   hf-rlft run online_dt/small --data PATH --output_dir DIR
system: online_dt
seed: 0
note: This recipe was not tuned on D4RL's data, so its scores do not compare with the paper's.
stages:
  offline:
    hidden_size: 64
    num_hidden_layers: 2
    num_attention_heads: 2
    dropout: 0
    context_length: 2
    eval_context_length: 1
    extend_eval_rtg: true
    action_head: auto
    <<: &pretraining
      entropy_from_data: true
      max_steps: 1500
      per_device_train_batch_size: 128
      learning_rate: 2e-3
      lr_scheduler_type: cosine_with_min_lr
      lr_scheduler_kwargs: {min_lr_rate: 0.15}
      weight_decay: 5e-4
      logging_steps: 80
  cloning:
    <<: *pretraining
  from_scratch: &acting
    <<: &after_offline
      entropy_from_data: true
      max_steps: 2400
      per_device_train_batch_size: 64
      # The schedule counts `offline`'s updates as made, so the rate falls from about 3e-4.
      learning_rate: 5e-4
      lr_scheduler_type: linear
      logging_steps: 80
      eval_strategy: steps
      eval_steps: 480
    policy_gradient_weight: 5
    steps_per_round: 14000
    updates_per_round: 80
    replay_size: 60
    replay_keeps: best
  further_offline:
    <<: *after_offline
    eval_on_start: true
    may_keep_start: true
  online:
    <<: *acting
    eval_on_start: true
    may_keep_start: true
evaluation:
  episodes: 30
