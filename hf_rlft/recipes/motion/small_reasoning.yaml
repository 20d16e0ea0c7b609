# A model that plans a motion in words before it writes the codes, measured with and without Chain-of-Motion.
#   hf-rlft run motion/small_reasoning --data PATH --output_dir DIR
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
    # Reasoning and its drafts triple the tokens. With a GPU, name a pretrained LM here.
    model_name_or_path: untrained
    reasoning: templated
    reasoning_weight: 0.5
    refinement_share: 0.3
    max_reasoning_length: 32
    text_vocabulary: seen
    lora_r: 32
    lora_alpha: 64
    max_steps: 1500
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 64
    learning_rate: 5e-3
    lr_scheduler_type: cosine
    warmup_steps: 30
    activation_checkpointing: false
    logging_steps: 50
    eval_strategy: steps
    eval_steps: 500
    validation_repeats: 2
evaluation:
  repeats: 3
  multimodality_captions: 32
  multimodality_samples: 16
  chain_of_motion: true
