# Text to motion from a pretrained LM, sized for 2 CPU cores and about an hour of captured clips.
#   hf-rlft run motion/small --data PATH --output_dir DIR
system: motion
seed: 0
note: The evaluator is trained in the run, so these figures do not compare with papers'.
data_notes:
  # The fingerprint of the Bandai Namco set of docs/motion-data.md.
  6a0231d72d2f3266: The motions are real capture, but their captions are templated.
stages:
  vqvae:
    hidden_size: 128
    codebook_size: 256
    codebook_dim: 32
    window_size: 32
    # A batch holds only about one vector for each code.
    reset_below: 0.2
    max_steps: 3000
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 256
    learning_rate: 1.5e-3
    adam_beta2: 0.99
    lr_scheduler_type: cosine
    warmup_steps: 100
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 500
    save_steps: 500
  evaluator: &encoder
    architecture: convolutional
    max_steps: 600
    per_device_train_batch_size: 64
    per_device_eval_batch_size: 64
    learning_rate: 1e-3
    weight_decay: 0.05
    logging_steps: 50
    eval_strategy: steps
    eval_steps: 200
    save_steps: 200
  reward_encoder:
    <<: *encoder
    architecture: recurrent
  sft:
    model_name_or_path: distilbert/distilgpt2
    lora_r: 32
    lora_alpha: 64
    disable_dropout: true
    max_steps: 600
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 64
    learning_rate: 2e-3
    lr_scheduler_type: cosine
    warmup_steps: 30
    activation_checkpointing: false
    logging_steps: 20
    eval_strategy: steps
    eval_steps: 200
    validation_repeats: 2
  grpo:
    # The paper's physical reward is logged, but has no weight.
    reward_funcs: [format, consistency, foot, physical]
    reward_weights: [0.2, 0.5, 0.8, 0.0]
    # Normalising within a group would make a waving figure's still feet count as much as a walker's sliding ones.
    scale_rewards: batch
    num_generations: 8
    num_generations_eval: 1
    max_steps: 120
    per_device_train_batch_size: 64
    per_device_eval_batch_size: 64
    learning_rate: 1.5e-4
    lr_scheduler_type: constant
    # Under a weaker KL term, the policy learns to answer a walk with some other motion whose feet do not slide.
    beta: 0.2
    activation_checkpointing: false
    logging_first_step: true
    logging_steps: 10
    eval_strategy: steps
    eval_steps: 30
    # The early checkpoints are all but the SFT model, and must not win on FID alone.
    eval_delay: 120
    validation_repeats: 3
evaluation:
  repeats: 6
  multimodality_captions: 32
  multimodality_samples: 16
