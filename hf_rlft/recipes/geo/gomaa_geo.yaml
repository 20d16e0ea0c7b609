# GOMAA-Geo (arXiv 2406.01917) at the size of its published code, for Massachusetts Buildings and a GPU.
# It has not been run at this size. docs/geo.md lists where it differs from the paper.
#   hf-rlft run geo/gomaa_geo --data PATH --output_dir DIR
system: geo
seed: 42
note: >-
  The `paper_` metrics follow the paper, where a sweep that sees nothing scores 0.797. The others draw the goal uniformly.
prepare:
  image_size: 1500
  patch_size: 300
  edge_depth: 0
  encoder: MVRL/Sat2Cap
  encoder_features: pooled
  encoder_input_size: 224
  image_mean: [0.3670, 0.3827, 0.3338]
  image_std: [0.2209, 0.1975, 0.1988]
  goal_encoder: openai/clip-vit-base-patch32
stages:
  gasp:
    budget: 10
    hidden_size: 1152
    num_hidden_layers: 12
    num_attention_heads: 12
    state_size: 512
    head_size: 128
    sight_size: 0
    action_tokens: true
    distances: [1, 2, 3, 4, 5, 6, 7, 8]
    # 3,000 epochs of four batches, with a restart every five.
    max_steps: 12000
    per_device_train_batch_size: 256
    learning_rate: 1e-5
    weight_decay: 1e-4
    lr_scheduler_type: cosine_with_restarts
    lr_scheduler_kwargs: {num_cycles: 600}
    logging_steps: 20
    eval_strategy: steps
    eval_steps: 200
  ppo:
    reward: dense
    distances: [1, 2, 3, 4, 5, 6, 7, 8]
    validation_distances: [7, 8]
    # A round of 80 episodes is about 640 moves, and takes four steps. In all, about 1e8 moves.
    per_device_train_batch_size: 80
    num_ppo_epochs: 4
    max_steps: 625000
    learning_rate: 0
    actor_learning_rate: 1e-4
    critic_learning_rate: 1e-4
    learning_rate_decay_per_round: 0.9999
    gamma: 0.93
    lam: 1
    whiten: returns
    cliprange: 0.2
    vf_coef: 1
    entropy_coef: 0.01
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 1000
