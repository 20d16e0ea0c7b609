# Length control from a pretrained encoder-decoder, sized for 2 CPU cores and documents of a few hundred words.
#   hf-rlft run summarization/small --data PATH --output_dir DIR
system: summarization
seed: 0
note: >-
  `lead` is the first three sentences or turns, not cut to length. ROUGE is `rouge-score`'s F1 with stemming, so does
  not compare with the Perl script's.
stages:
  sft:
    model_name_or_path: google/flan-t5-small
    controls: [length_bin]
    length_bins: 4
    # The last bin's median is 35, which a short chat fills only by repeating itself.
    length_targets: [9, 15, 22, 32]
    request_input: countdown
    max_source_length: 256
    max_summary_length: 96
    freeze_embeddings: true
    disable_dropout: true
    max_steps: 160
    per_device_train_batch_size: 12
    per_device_eval_batch_size: 32
    learning_rate: 4e-4
    warmup_steps: 5
    logging_steps: 20
    eval_strategy: steps
    eval_steps: 160
    save_steps: 40
    validation_examples: 200
  constrained:
    reward_funcs: [rouge_l]
    costs:
      length_bin: {limit: 0.005, initial_multiplier: 1}
      repeated_trigrams: {limit: 0.002, initial_multiplier: 2}
      fragments: {limit: 0.05, initial_multiplier: 1}
    token_blame: 22
    freeze_embeddings: true
    # With no pull towards the references, ROUGE falls, and the model meets a length with fragments or filler.
    likelihood_weight: 0.3
    frozen_layers: 4
    num_generations: 6
    num_generations_eval: 1
    # Greedy summaries repeat themselves more than samples do. Cooler samples show the fault, so RL can mend it.
    temperature: 0.4
    max_steps: 200
    per_device_train_batch_size: 48
    per_device_eval_batch_size: 32
    learning_rate: 2e-4
    countdown_learning_rate: 0.015
    warmup_steps: 3
    activation_checkpointing: false
    logging_steps: 5
    eval_strategy: steps
    eval_steps: 200
    save_steps: 10
    load_best_model_at_end: false
    validation_examples: 200
