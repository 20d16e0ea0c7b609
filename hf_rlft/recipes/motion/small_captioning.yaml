# The text-to-motion model of `motion/small`, which then learns to reason about a clip and caption it.
#   hf-rlft run motion/small_captioning --data PATH --output_dir DIR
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
  t2m_sft:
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
  sft:
    task: m2t
    reasoning: templated
    reasoning_weight: 0.5
    max_reasoning_length: 32
    max_caption_length: 48
    # Captions from templates have few words, so the head can skip the rest.
    text_vocabulary: seen
    disable_dropout: true
    max_steps: 240
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 64
    learning_rate: 1.5e-3
    lr_scheduler_type: cosine
    warmup_steps: 10
    activation_checkpointing: false
    logging_steps: 20
    eval_strategy: steps
    eval_steps: 120
    save_steps: 40
  grpo:
    task: m2t
    # A caption that leaves out the manner is easier to entail, and near every reference. By themselves, `semantic`
    # and `coherence` shorten captions and lower every metric.
    reward_funcs: [cider, semantic, coherence]
    reward_weights: [1.0, 0.2, 0.02]
    reward_normalization: [batch, batch, batch]
    num_generations: 8
    num_generations_eval: 1
    # Captions are decoded greedily. Warm samples often guess the manner wrongly, and RL then learns to leave it out.
    temperature: 0.4
    max_steps: 16
    per_device_train_batch_size: 64
    per_device_eval_batch_size: 64
    learning_rate: 4e-5
    beta: 0.1
    activation_checkpointing: false
    logging_first_step: true
    logging_steps: 5
    eval_strategy: steps
    eval_steps: 8
evaluation:
  bertscore_baseline: 0.3522
