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
      repeated_trigrams: {limit: 0.003, initial_multiplier: 1}
      fragments: {limit: 0.05, initial_multiplier: 1}
    token_blame: 8
    freeze_embeddings: true
    # With no pull towards the references, the model learns to meet a length by ending mid-sentence with a full stop.
    likelihood_weight: 0.2
    frozen_layers: 4
    num_generations: 8
    num_generations_eval: 1
    # Greedy summaries repeat themselves more than samples do. Cooler samples show the fault, so RL can mend it.
    temperature: 0.6
    max_steps: 120
    per_device_train_batch_size: 48
    per_device_eval_batch_size: 32
    learning_rate: 1.5e-4
    countdown_learning_rate: 0.01
    warmup_steps: 3
    activation_checkpointing: false
    logging_steps: 5
    eval_strategy: steps
    eval_steps: 120
    save_steps: 10
    load_best_model_at_end: false
    validation_examples: 200
