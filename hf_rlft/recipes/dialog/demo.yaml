# Visual dialog in a made-up world, with tiny bots and no download.
#   hf-rlft run dialog/demo --output_dir DIR
system: dialog
data: drawn
seed: 0
data_notes:
  drawn: >-
    A made-up world of ten kinds of thing, whose scripted dialogs are mostly small talk. Its regions are categories and
    boxes, not a vision model's features, and its options are all the possible answers.
stages:
  sft:
    model_name_or_path: untrained
    hidden_size: 48
    sight_size: 48
    shared_lm: true
    feature_head: words
    dialog_ridge: 3
    rounds: 5
    max_turn_tokens: 8
    cosine_penalty: 0.1
    huber_penalty: 0.007
    max_steps: 500
    per_device_train_batch_size: 16
    learning_rate: 4e-3
    warmup_steps: 20
    max_grad_norm: 1
    logging_steps: 50
  rl:
    most_human_rounds: 1
    fewest_human_rounds: 0
    curriculum_steps: 1
    refit_steps: 20
    questioner: {policy_weight: 20, diversity_coef: 0.01, informativity_coef: 0.01, max_grad_norm: 1}
    answerer: {policy_weight: 1, diversity_coef: 0.01, informativity_coef: 0.01, max_grad_norm: 1, learning_rate: 3e-4}
    max_steps: 60
    per_device_train_batch_size: 64
    learning_rate: 1e-3
    logging_steps: 5
evaluation:
  likelihood_dialogs: 100
  batch_size: 250
