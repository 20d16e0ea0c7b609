# Entity control from a pretrained encoder-decoder, sized as `summarization/small` is.
#   hf-rlft run summarization/small_entities --data PATH --output_dir DIR
system: summarization
seed: 0
note: "`lead` is the first three sentences or turns."
stages:
  sft:
    model_name_or_path: google/flan-t5-small
    controls: [entities]
    request_input: prefix
    max_source_length: 256
    max_summary_length: 96
    freeze_embeddings: true
    disable_dropout: true
    max_steps: 160
    per_device_train_batch_size: 12
    learning_rate: 4e-4
    warmup_steps: 5
    logging_steps: 20
    save_steps: 40
  constrained:
    reward_funcs: [rouge_l]
    costs:
      missing_entities: {limit: 0.03, initial_multiplier: 1}
      repeated_entities: {limit: 0.02}
      repeated_trigrams: {limit: 0.005}
      fragments: {limit: 0.05}
    token_blame: 8
    likelihood_weight: 0.2
    freeze_embeddings: true
    frozen_layers: 4
    num_generations: 8
    temperature: 0.8
    max_steps: 120
    per_device_train_batch_size: 48
    learning_rate: 2e-4
    warmup_steps: 3
    activation_checkpointing: false
    logging_steps: 5
    save_steps: 20
