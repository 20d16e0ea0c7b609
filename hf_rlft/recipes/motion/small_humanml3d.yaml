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
    side_weight: 1.0
    max_steps: 700
    per_device_train_batch_size: 128
    per_device_eval_batch_size: 128
    learning_rate: 2e-3
    weight_decay: 0.05
    lr_scheduler_type: cosine
    warmup_steps: 30
    logging_steps: 50
    eval_strategy: steps
    eval_steps: 350
    save_steps: 350
  # Its sentence model, its layers and its seed are not the judge's.
  reward_encoder:
    <<: *encoder
    architecture: recurrent
    text_model: sentence-transformers/all-MiniLM-L6-v2
  sft:
    mirror: true
    crops: 4
    model_name_or_path: EleutherAI/pythia-31m
    num_hidden_layers: 2
    lora_r: 64
    lora_alpha: 128
    # With much of it the model learns to read the caption, but if it never falls, samples freeze and run on.
    code_dropout: 0.6
    final_code_dropout: 0.15
    caption_dropout: 0.1
    guidance_scale: 3.0
    duration_share: 0.5
    infill_share: 0.2
    continuation_share: 0.15
    max_steps: 5000
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 64
    learning_rate: 1.5e-3
    token_learning_rate: 4.5e-3
    adam_beta2: 0.99
    lr_scheduler_type: cosine
    warmup_steps: 100
    activation_checkpointing: false
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 1000
    load_best_model_at_end: false
    validation_repeats: 2
  grpo:
    mirror: true
    rewording_share: 0.4
    duration_share: 0.4
    infill_share: 0.15
    continuation_share: 0.15
    reward_funcs: [consistency, sides, foot, duration, seam]
    reward_weights: [1.0, 1.5, 0.3, 0.5, 1.0]
    scale_rewards: batch
    num_generations: 8
    num_generations_eval: 1
    max_steps: 525
    per_device_train_batch_size: 128
    per_device_eval_batch_size: 64
    learning_rate: 2e-4
    lr_scheduler_type: linear
    warmup_steps: 10
    beta: 0.05
    activation_checkpointing: false
    logging_first_step: true
    logging_steps: 10
    eval_strategy: steps
    eval_on_start: true
    eval_steps: 75
    metric_for_best_model: r_precision_top3
    validation_repeats: 3
evaluation:
  repeats: 6
  tuning_temperatures: [0.7, 1.0]
  tuning_guidance_scales: [2.0, 3.0, 4.5, 6.0]
  multimodality_captions: 32
  multimodality_samples: 16
