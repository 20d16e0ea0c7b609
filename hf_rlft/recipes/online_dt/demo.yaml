# The whole method in a few minutes on a CPU, on CartPole episodes that are recorded as it starts.
#   hf-rlft run online_dt/demo --output_dir DIR
system: online_dt
data: drifting_cartpole
seed: 0
note: "`further_offline` makes as many updates as `online`, without acting."
data_notes:
  drifting_cartpole: This is a toy, whose logged episodes come from a scripted controller that drifts off the track.
stages:
  offline:
    hidden_size: 32
    num_hidden_layers: 1
    num_attention_heads: 2
    dropout: 0
    context_length: 2
    eval_rtg: 500
    max_steps: 500
    per_device_train_batch_size: 128
    learning_rate: 3e-3
    logging_steps: 50
  further_offline: &after_offline
    max_steps: 1500
    per_device_train_batch_size: 128
    learning_rate: 1e-3
    lr_scheduler_type: constant
    logging_steps: 50
    eval_strategy: steps
    eval_steps: 250
  online:
    <<: *after_offline
    eval_on_start: true
    replay_size: 64
    episodes_per_round: 32
    updates_per_round: 50
    online_rtg: 600
