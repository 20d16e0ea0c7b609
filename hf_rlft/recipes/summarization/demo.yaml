# Length control on made-up chats, from a tiny untrained T5. It needs no download, and shows that the pipeline runs.
#   hf-rlft run summarization/demo --output_dir DIR
system: summarization
data: made_up_chats
seed: 0
note: The demo's model is tiny and starts untrained.
data_notes:
  made_up_chats: The chats and their summaries are filled from templates.
stages:
  sft:
    model_name_or_path: untrained
    controls: [length_bin]
    length_edges: [6, 11, 16]
    max_summary_length: 40
    max_steps: 600
    per_device_train_batch_size: 32
    per_device_eval_batch_size: 64
    learning_rate: 5e-3
    warmup_steps: 20
    logging_steps: 50
    eval_strategy: steps
    eval_steps: 300
  constrained:
    reward_funcs: [rouge_l]
    costs:
      length_bin: {limit: 0.01, initial_multiplier: 1}
      repeated_trigrams: {limit: 0.005}
    num_generations: 8
    num_generations_eval: 1
    max_steps: 60
    per_device_train_batch_size: 64
    per_device_eval_batch_size: 32
    learning_rate: 2e-4
    activation_checkpointing: false
    logging_steps: 10
    eval_strategy: steps
    eval_steps: 30
    load_best_model_at_end: false
