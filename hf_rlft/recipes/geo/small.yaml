# Active geo-localization from raw pixel edges, sized for a CPU and a few dozen aerial images.
#   hf-rlft run geo/small --data PATH --output_dir DIR
system: geo
seed: 0
note: >-
  The goal is uniform over the other cells, so all success above `blind` comes from seeing. The `paper_` metrics draw it
  4 to 8 moves away, where position alone tells much. The goal's picture is cut from the image that is searched.
prepare:
  patch_size: 32
  edge_depth: 2
  edge_bins: 32
stages:
  gasp:
    budget: 10
    hidden_size: 64
    num_hidden_layers: 2
    head_size: 64
    max_steps: 1500
    per_device_train_batch_size: 64
    learning_rate: 6e-3
    warmup_steps: 50
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 500
  ppo:
    reward: sparse
    max_steps: 2000
    per_device_train_batch_size: 128
    num_mini_batches: 4
    learning_rate: 1.5e-3
    warmup_steps: 20
    gamma: 0.97
    entropy_coef: 0.02
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 250
    validation_episodes: 4800
