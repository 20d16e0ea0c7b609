# The settings of Xu et al. (arXiv 2107.05250), for VisDial v1.0 with Faster R-CNN regions, on a GPU.
# GPT-2 stands in for their LSTMs. It has not been run at this size.
#   hf-rlft run dialog/visdial --data PATH --output_dir DIR
system: dialog
seed: 32
# The test split's answers are not public.
split: validation
stages:
  sft:
    model_name_or_path: openai-community/gpt2
    min_token_count: 1
    sight_size: 512
    feature_head: state
    feature_dropout: 0.5
    cosine_penalty: 0.1
    huber_penalty: 0.007
    # The decay is 0.9997592083 for every 10 steps.
    questioner: {learning_rate: 1e-3, min_learning_rate: 5e-5, learning_rate_decay: 0.9999759182}
    answerer: {learning_rate: 4e-4, min_learning_rate: 5e-6, learning_rate_decay: 0.9999759182}
    lr_scheduler_type: constant_with_warmup
    warmup_steps: 500
    num_train_epochs: 80
    per_device_train_batch_size: 32
    logging_steps: 100
    eval_strategy: epoch
    validation_examples: 2064
  rl:
    most_human_rounds: 9
    fewest_human_rounds: 4
    feature_dropout: 0.5
    questioner: {learning_rate: 1e-3, min_learning_rate: 5e-5, learning_rate_decay: 0.9999759182}
    answerer: {learning_rate: 1e-4, min_learning_rate: 5e-6, learning_rate_decay: 0.9999759182}
    lr_scheduler_type: constant
    num_train_epochs: 80
    per_device_train_batch_size: 32
    logging_steps: 100
    eval_strategy: epoch
    validation_examples: 2064
