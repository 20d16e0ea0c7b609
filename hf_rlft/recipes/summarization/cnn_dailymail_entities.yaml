# Entity control on CNN/DailyMail, with the settings of Chan et al. (arXiv 2108.03405).
# They are for 4 GPUs, and have not been run.
#   accelerate launch --num_processes 4 -m hf_rlft run summarization/cnn_dailymail_entities --output_dir DIR
system: summarization
data: abisee/cnn_dailymail
prepare:
  hub_config: 3.0.0
  entity_model: dslim/bert-base-NER
# A few of its articles are empty.
skip_invalid: true
seed: 9527
note: The paper's text is tokenised and its ROUGE is the Perl script's, so its figures do not compare with these.
stages:
  sft:
    model_name_or_path: distilbert/distilgpt2
    controls: [entities]
    request_input: prefix
    max_source_length: 544
    max_summary_length: 100
    omit_share: 0
    num_train_epochs: 12
    per_device_train_batch_size: 6
    gradient_accumulation_steps: 3
    learning_rate: 5e-5
    logging_steps: 100
    eval_strategy: epoch
  constrained:
    reward_funcs: [bertscore]
    reward_options:
      bertscore: {model: google-bert/bert-base-uncased, baseline: 0.3522}
    advantage_baseline: greedy
    requests: reference
    omit_share: 0
    num_generations: 1
    costs:
      # A violation counts for at most 0.4, so a multiplier rises by up to 1e-5 a step, as under the paper's Adam.
      repeated_entities: &cost {limit: 0, initial_multiplier: 0.01, learning_rate: 2.5e-5, damping: 0}
      repeated_trigrams: *cost
      qa: {<<: *cost, limit: -0.9}
    frozen_layers: 4
    max_completion_length: 75
    num_train_epochs: 20
    per_device_train_batch_size: 12
    gradient_accumulation_steps: 3
    learning_rate: 1.77e-5
    logging_steps: 100
    eval_strategy: epoch
    metric_for_best_model: reward
evaluation:
  num_beams: 5
