# Entity control from a pretrained encoder-decoder, in a short run on a CPU.
#   hf-rlft run summarization/small_entities --data PATH --output_dir DIR
system: summarization
seed: 0
note: Measured on 300 documents of the split. `lead` is the first three sentences or turns.
stages:
  sft:
    model_name_or_path: google/flan-t5-small
    controls: [entities]
    copy_gate: true
    max_source_length: 192
    max_summary_length: 80
    freeze_encoder: true
    content_weight: 2
    disable_dropout: true
    max_steps: 48
    per_device_train_batch_size: 12
    learning_rate: 4e-4
    warmup_steps: 5
    logging_steps: 10
    save_steps: 20
  constrained:
    reward_funcs: [rouge_l]
    costs:
      missing_entities: {limit: 0.02, initial_multiplier: 4}
      repeated_entities: {limit: 0.02}
      repeated_trigrams: {limit: 0.002, initial_multiplier: 3, max_multiplier: 3}
      repeated_words: {limit: 0.05, initial_multiplier: 1, max_multiplier: 1}
      fragments: {limit: 0.05, initial_multiplier: 1}
    token_blame: 12
    # More would pull the gate back to what suits the references.
    likelihood_weight: 0.15
    content_weight: 2
    freeze_encoder: true
    num_generations: 4
    temperature: 0.6
    max_steps: 32
    per_device_train_batch_size: 36
    learning_rate: 1.5e-4
    countdown_learning_rate: 0.07
    warmup_steps: 3
    activation_checkpointing: false
    logging_steps: 5
    save_steps: 20
evaluation:
  max_examples: 300
