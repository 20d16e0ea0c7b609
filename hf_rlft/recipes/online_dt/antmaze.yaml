# The Online Decision Transformer (arXiv 2202.05607) at the paper's size, for a GPU. It has not been run at this size.
# For AntMaze umaze and umaze-diverse. It needs `pip install gymnasium-robotics`.
# † marks a setting from memory of the paper, which could not be confirmed. Take those as starting points.
#   hf-rlft run online_dt/antmaze --data D4RL/antmaze/umaze-v1 --output_dir DIR
system: online_dt
seed: 0
data_notes:
  "*d4rl/antmaze/*": >-
    This is Minari's re-recording of the task, on another simulator than the paper's, so scores compare only roughly.
prepare:
  # Minari's copy names an environment of gymnasium-robotics, whose episodes go on after the goal. The paper's end there.
  env_kwargs: {continuing_task: false}
  end_at_success: true
  reference_scores: [0, 1]
stages:
  offline:
    hidden_size: 512
    num_hidden_layers: 4
    num_attention_heads: 4
    dropout: 0.1
    context_length: 20
    eval_context_length: 5  # †
    ordering: true  # †
    return_scale: 1
    eval_rtg: 1  # †
    max_steps: 7000  # †
    <<: &updates
      per_device_train_batch_size: 256
      optim: lamb
      learning_rate: 1e-3  # †
      weight_decay: 0  # †
      # One schedule runs through both stages.
      lr_scheduler_type: constant_with_warmup
      warmup_steps: 10000
      logging_steps: 300
  online:
    <<: *updates
    replay_size: 1500  # †
    online_rtg: 2  # †
    episodes_per_round: 1
    updates_per_round: 300
    # At most 1,500 rounds, validated every 10. The paper's table is at 200,000 environment steps.
    max_steps: 450000
    eval_strategy: steps
    eval_steps: 3000
    eval_on_start: true
    load_best_model_at_end: false
evaluation:
  episodes: 100
