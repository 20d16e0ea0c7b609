# Active geo-localization on drawn landscapes: no download, and a few minutes on a CPU.
#   hf-rlft run geo/demo --output_dir DIR
#   hf-rlft generate DIR drawn --output search.gif
system: geo
data: drawn
seed: 0
data_notes:
  drawn: The imagery is drawn by a program, so these figures show only that the pipeline learns.
stages:
  gasp:
    head_size: 64
    max_steps: 300
    per_device_train_batch_size: 64
    learning_rate: 6e-3
    warmup_steps: 30
    logging_steps: 25
    eval_strategy: steps
    eval_steps: 100
    validation_episodes: 1200
  ppo:
    reward: sparse
    max_steps: 400
    per_device_train_batch_size: 128
    num_mini_batches: 4
    learning_rate: 1.5e-3
    warmup_steps: 20
    gamma: 0.97
    entropy_coef: 0.02
    logging_steps: 20
    eval_strategy: steps
    eval_steps: 100
    validation_episodes: 1200
evaluation:
  by_distance: false
