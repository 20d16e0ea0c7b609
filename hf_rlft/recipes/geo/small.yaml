# Active geo-localization from raw pixel edges, sized for a CPU and a few dozen aerial images.
#   hf-rlft run geo/small --data PATH --output_dir DIR
system: geo
seed: 0
note: >-
  The goal is uniform over the other cells, so all success above `blind` comes from seeing. The `paper_` metrics draw it
  4 to 8 moves away, where position alone tells much. With one date, the goal's picture is cut from the image
  that is searched, and the `shifted_` metrics move it by up to an eighth of a patch and change its light by up to 20%.
prepare:
  patch_size: 32
  edge_depth: 6
  edge_bins: 32
stages:
  gasp:
    <<: &altered {goal_shift: 0.125, goal_light: 0.25, goal_blur: 0.5, altered_share: 0.65}
    max_shift: 4
    direction_weight: 1
    budget: 10
    hidden_size: 64
    num_hidden_layers: 2
    head_size: 64
    max_steps: 1500
    per_device_train_batch_size: 40
    learning_rate: 8e-3
    warmup_steps: 50
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 500
    validation_episodes: 1200
  ppo:
    <<: *altered
    reward: sparse
    max_steps: 1200
    per_device_train_batch_size: 128
    num_mini_batches: 4
    learning_rate: 1.5e-3
    warmup_steps: 20
    gamma: 0.97
    entropy_coef: 0.02
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 300
    validation_episodes: 2400
