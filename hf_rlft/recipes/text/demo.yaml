# Shopping lists as JSON, from a tiny untrained LM. It needs no download, and shows a cost that holds a reward back.
#   hf-rlft run text/demo --output_dir DIR
system: text
data: made_up_lists
seed: 0
note: The demo's model is tiny and starts untrained. Completions are sampled, as the cost's limit is on samples.
data_notes:
  made_up_lists: The notes are filled from a template.
stages:
  sft:
    model_name_or_path: untrained
    json_schema:
      type: array
      items: {enum: [apples, bread, cheese, eggs, honey, milk, onions, pasta, rice, salt, soup, tea]}
      minItems: 1
      maxItems: 12
    max_steps: 400
    per_device_train_batch_size: 32
    learning_rate: 3e-3
    warmup_steps: 20
    activation_checkpointing: false
    logging_steps: 50
  grpo:
    # A list of all twelve foods would earn the whole reward. The cost leaves room for the right ones alone.
    reward_funcs: [word_recall]
    costs:
      # A multiplier that starts high and falls slowly keeps the mean under the limit, and not on either side of it.
      words: {limit: 3.5, initial_multiplier: 0.7, learning_rate: 0.01, damping: 1}
    max_completion_length: 48
    num_generations: 8
    num_generations_eval: 1
    max_steps: 200
    per_device_train_batch_size: 128
    per_device_eval_batch_size: 100
    learning_rate: 1e-3
    activation_checkpointing: false
    logging_steps: 10
    eval_strategy: steps
    eval_steps: 50
    load_best_model_at_end: false
evaluation:
  temperature: 1.0
