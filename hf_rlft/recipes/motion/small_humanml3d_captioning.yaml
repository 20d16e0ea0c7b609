# Teaches the model of `motion/small_humanml3d` to caption clips, in the words of the people who wrote the data.
#   hf-rlft run motion/small_humanml3d_captioning --data PATH --sft.start_from THAT_RUN --output_dir DIR
system: motion
seed: 0
note: The evaluator is the starting model's own, so its figures do not compare with papers'.
stages:
  sft:
    start_from: outputs/small_humanml3d
    task: m2t
    mirror: true
    crops: 4
    code_dropout: 0.15
    max_caption_length: 128
    # A few thousand words are all that the captions use, so the head can skip the rest.
    text_vocabulary: seen
    max_steps: 1400
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 64
    learning_rate: 1.5e-3
    adam_beta2: 0.99
    lr_scheduler_type: cosine
    warmup_steps: 50
    activation_checkpointing: false
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 700
  grpo:
    task: m2t
    mirror: true
    reward_funcs: [cider, consistency]
    reward_normalization: [batch, batch]
    num_generations: 8
    num_generations_eval: 1
    # Captions are decoded greedily, so the rollouts are kept cool.
    temperature: 0.7
    max_steps: 100
    per_device_train_batch_size: 128
    per_device_eval_batch_size: 64
    learning_rate: 1e-4
    beta: 0.05
    activation_checkpointing: false
    logging_first_step: true
    logging_steps: 10
    eval_strategy: steps
    eval_steps: 50
evaluation:
  bertscore_baseline: 0.3522
