# Text to motion from sentences that people wrote, sized for 2 CPU cores and a few hours of clips.
#   hf-rlft run motion/small_humanml3d --data PATH --output_dir DIR
system: motion
seed: 0
note: The evaluator is trained in the run, so these figures do not compare with papers'.
stages:
  vqvae:
    mirror: true
    hidden_size: 128
    codebook_size: 512
    codebook_dim: 16
    window_size: 32
    # A batch holds only one vector for every two codes.
    reset_below: 0.1
    position_weight: 2.0
    foot_weight: 0.3
    max_steps: 5000
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 256
    learning_rate: 1.5e-3
    adam_beta2: 0.99
    lr_scheduler_type: cosine
    warmup_steps: 100
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 1000
    save_steps: 1000
  evaluator: &encoder
    mirror: true
    architecture: convolutional
    text_model: sentence-transformers/all-MiniLM-L12-v2
    crop_share: 0.3
    max_steps: 600
    per_device_train_batch_size: 128
    per_device_eval_batch_size: 128
    learning_rate: 2e-3
    weight_decay: 0.05
    lr_scheduler_type: cosine
    warmup_steps: 30
    logging_steps: 50
    eval_strategy: steps
    eval_steps: 200
    save_steps: 200
