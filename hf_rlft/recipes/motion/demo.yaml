# The whole pipeline in a few minutes, with no data and no network.
system: motion
data: procedural_sliding
seed: 0
note: The demo's LM is tiny and starts untrained.
data_notes:
  procedural: The motions are procedural, and their captions are templated.
  procedural_sliding: >-
    The motions are procedural, and their captions are templated. Half of the training takes slide across the floor on
    purpose: SFT copies that fault, and GRPO's foot reward removes it.
stages:
  vqvae:
    hidden_size: 64
    codebook_size: 128
    codebook_dim: 16
    window_size: 32
    reset_below: 0.2
    max_steps: 1500
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 64
    learning_rate: 2e-3
    adam_beta2: 0.99
    lr_scheduler_type: cosine
    warmup_steps: 50
    logging_steps: 50
    eval_strategy: steps
    eval_steps: 500
    save_steps: 500
  evaluator: &encoder
    architecture: convolutional
    hidden_size: 64
    embedding_size: 16
    max_steps: 200
    per_device_train_batch_size: 32
    learning_rate: 2e-3
    logging_steps: 20
    save_steps: 100
  reward_encoder:
    <<: *encoder
    architecture: recurrent
  sft:
    model_name_or_path: untrained
    lora_r: 32
    lora_alpha: 64
    duration_share: 0.5
    infill_share: 0.2
    continuation_share: 0.15
    max_steps: 800
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 64
    learning_rate: 5e-3
    lr_scheduler_type: cosine
    warmup_steps: 30
    activation_checkpointing: false
    logging_steps: 20
    eval_strategy: steps
    eval_steps: 200
    validation_repeats: 3
  grpo:
    duration_share: 0.5
    # The paper's physical reward is logged, but has no weight.
    reward_funcs: [format, consistency, foot, physical]
    reward_weights: [0.2, 1.0, 0.8, 0.0]
    # Normalising within a group would make a waving figure's still feet count as much as a walker's sliding ones.
    scale_rewards: batch
    num_generations: 8
    num_generations_eval: 1
    max_steps: 60
    per_device_train_batch_size: 64
    per_device_eval_batch_size: 64
    learning_rate: 3e-4
    beta: 0.05
    activation_checkpointing: false
    logging_first_step: true
    logging_steps: 5
    eval_strategy: steps
    eval_steps: 20
    validation_repeats: 3
evaluation:
  multimodality_captions: 26
  multimodality_samples: 10
