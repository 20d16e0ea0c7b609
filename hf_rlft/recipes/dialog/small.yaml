# Visual dialog with two 14M-parameter bots, sized for a CPU and about 10,000 dialogs.
#   hf-rlft run dialog/small --data PATH --output_dir DIR
system: dialog
seed: 0
note: >-
  Options are ranked by a dot-product head, except in the `likelihood_` metrics. `prior` asks nothing, so shows the
  humans' questions and answers. Where regions have categories, both stages also train on counting rounds that are
  written from them.
data_notes:
  # The fingerprint of the set of docs/results.md.
  e4f81767a7555059: >-
    The regions are COCO's object boxes, not a vision model's features, and the answer options are rebuilt, so these
    figures do not compare with published ones.
stages:
  sft:
    model_name_or_path: EleutherAI/pythia-14m
    shared_lm: true
    min_token_count: 4
    feature_head: words
    caption_ridge: 2
    counting_rounds: 3
    ranking_head: true
    cosine_penalty: 0.1
    huber_penalty: 0.007
    num_train_epochs: 1.25
    per_device_train_batch_size: 8
    train_sampling_strategy: group_by_length
    learning_rate: 5e-4
    answerer: {learning_rate: 3e-3}
    warmup_steps: 30
    max_grad_norm: 1
    logging_steps: 100
  refit: &self_play
    most_human_rounds: 1
    fewest_human_rounds: 0
    curriculum_steps: 1
    counting_rounds: 14
    baseline: round
    # Warm samples find the good questions, but meet the limit on repeats by chance, while greedy games still loop.
    temperature: 0.55
    final_temperature: 0.25
    greedy_from_step: 190
    refit_steps: 8
    question_weight: 3
    questioner:
      learning_rate: 2.4e-4
      max_grad_norm: 1
      policy_weight: 10
      task_coef: 0.5
      information_coef: 1
      diversity_coef: 0.003
      informativity_coef: 0.003
    answerer:
      # A quicker or more strongly rewarded answerer drifts into a code of false answers.
      learning_rate: 2e-4
      freeze_lm: true
      max_grad_norm: 1
      policy_weight: 0.5
      diversity_coef: 0.003
      informativity_coef: 0.003
    costs:
      # With `repeated_questions` alone, the questioner rewords one question, or strings nouns together.
      repeated_topics: 0.03
      novel_questions: 0.04
      # People ask "how many trucks" only where there are some, so the answerer says "1" to it whatever it sees.
      question_words: {at_least: 4.9}
    max_steps: 270
    lr_scheduler_type: polynomial
    lr_scheduler_kwargs: {power: 0.6}
    per_device_train_batch_size: 64
    logging_steps: 10
    save_steps: 20
  rl: *self_play
evaluation:
  script_candidates: 16
  likelihood_dialogs: 50
  batch_size: 128
