# Length control from a pretrained encoder-decoder, sized for 2 CPU cores. Bins and lengths come from the data.
#   hf-rlft run summarization/small --data PATH --output_dir DIR
system: summarization
seed: 0
note: >-
  A document is asked only for lengths that the references to documents of its size reach. The metrics that end in
  `_any_length` ask every document for every length. `lead` is the first three sentences or turns, not cut to length.
  ROUGE is `rouge-score`'s F1 with stemming, so does not compare with the Perl script's.
stages:
  sft:
    model_name_or_path: google/flan-t5-small
    controls: [length_bin]
    length_bins: 4
    supported_length_quantile: 0.9
    request_input: countdown
    max_source_length: 256
    max_summary_length: 144
    freeze_embeddings: true
    freeze_encoder: true
    content_weight: 2
    disable_dropout: true
    max_steps: 100
    per_device_train_batch_size: 12
    learning_rate: 4e-4
    warmup_steps: 5
    logging_steps: 20
    save_steps: 50
  constrained:
    reward_funcs: [rouge_l]
    # Each cost closes the way round the one before. The caps keep one that cannot be met from drowning the others.
    costs:
      length_bin: {limit: 0.01, initial_multiplier: 4, max_multiplier: 5}
      repeated_trigrams: {limit: 0.002, initial_multiplier: 3, max_multiplier: 3}
      fragments: {limit: 0.05, initial_multiplier: 1, max_multiplier: 2}
      filler: {limit: 0.11, initial_multiplier: 1, max_multiplier: 1.5}
      repeated_words: {limit: 0.05, initial_multiplier: 2, max_multiplier: 2}
      stray_words: {limit: 0.15, initial_multiplier: 1.5, max_multiplier: 1.5}
    # Where nearly every reference strays, as in abstractive news, charging for it turns summaries into nonsense.
    max_reference_cost: 0.9
    token_blame: 12
    # With no pull towards the references, ROUGE falls, and the model meets a length with fragments or filler.
    likelihood_weight: 0.3
    content_weight: 2
    freeze_embeddings: true
    freeze_encoder: true
    num_generations: 4
    num_generations_eval: 1
    # Greedy summaries repeat themselves more than samples do. Cooler samples show the fault, so RL can mend it.
    temperature: 0.5
    max_steps: 64
    per_device_train_batch_size: 48
    per_device_eval_batch_size: 32
    learning_rate: 2e-4
    countdown_learning_rate: 0.015
    warmup_steps: 3
    activation_checkpointing: false
    logging_steps: 8
    save_steps: 16
    load_best_model_at_end: false
evaluation:
  max_examples: 1000
  unsupported_model: MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli
  # About 110 chats, and far fewer long articles. With null, the judge reads every document.
  unsupported_words: 24000
