# Abstractiveness control from a pretrained encoder-decoder, in a short run on a CPU.
#   hf-rlft run summarization/small_abstractiveness --data PATH --output_dir DIR
system: summarization
seed: 0
note: Measured on 300 documents of the split. `lead` is the first three sentences or turns.
stages:
  sft:
    model_name_or_path: google/flan-t5-small
    controls: [abstractiveness]
    max_source_length: 192
    max_summary_length: 80
    freeze_embeddings: true
    frozen_layers: 4
    disable_dropout: true
    max_steps: 60
    per_device_train_batch_size: 12
    learning_rate: 6e-4
    warmup_steps: 5
    logging_steps: 10
    save_steps: 20
  constrained:
    reward_funcs: [rouge_l]
    costs:
      abstractiveness: {limit: 0.05, initial_multiplier: 1}
      conjunction: {limit: 0.1}
      repeated_trigrams: {limit: 0.003, initial_multiplier: 2}
      fragments: {limit: 0.03, initial_multiplier: 1}
    token_blame: 16
    likelihood_weight: 0.2
    freeze_embeddings: true
    frozen_layers: 4
    num_generations: 4
    temperature: 0.6
    max_steps: 100
    per_device_train_batch_size: 36
    learning_rate: 3e-4
    countdown_learning_rate: 0.1
    warmup_steps: 3
    activation_checkpointing: false
    logging_steps: 5
    save_steps: 20
evaluation:
  max_examples: 300
