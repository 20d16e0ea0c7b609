# `motion/small`, with a limit on foot skating in place of a tuned weight.
#   hf-rlft run motion/small_constrained --data PATH --output_dir DIR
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
    reward_funcs: [format, consistency]
    # A motion of the wrong kind then loses far more reward than its still feet can gain.
    scale_rewards: batch
    costs:
      # About 0.9 times the skating of `sft` on the data of docs/motion-data.md.
      foot_skating: {limit: 0.106, initial_multiplier: 0.5}
    num_generations: 8
    num_generations_eval: 1
    max_steps: 80
    per_device_train_batch_size: 64
    per_device_eval_batch_size: 64
    learning_rate: 1.5e-4
    lr_scheduler_type: constant
    beta: 0.2
    activation_checkpointing: false
    logging_first_step: true
    logging_steps: 10
    eval_strategy: steps
    eval_steps: 40
    save_steps: 20
    # FID knows nothing of the limit.
    load_best_model_at_end: false
    validation_repeats: 3
evaluation:
  repeats: 6
  multimodality_captions: 32
  multimodality_samples: 16
