# Text to motion on HumanML3D, with MoRL's settings (arXiv 2602.14534). It needs a large GPU, and has not been run.
#   hf-rlft run motion/humanml3d --data PATH --output_dir DIR
# For figures that compare with papers', add the published files (see docs/motion-data.md):
#   --vqvae.pretrained net_last.pth --evaluator.pretrained text_mot_match/model/finest.tar
system: motion
seed: 0
# The published loaders pass over any clip that they cannot read. We list those that are left out.
skip_invalid: true
note: Unless `evaluator.pretrained` names the published evaluator, these figures do not compare with papers'.
stages:
  vqvae:
    codebook_size: 512
    window_size: 64
    max_steps: 300000
    per_device_train_batch_size: 256
    per_device_eval_batch_size: 256
    learning_rate: 2e-4
    adam_beta2: 0.99
    warmup_steps: 1000
    # The rate drops to a twentieth at step 200,000.
    lr_scheduler_type: warmup_stable_decay
    lr_scheduler_kwargs: {num_stable_steps: 199000, num_decay_steps: 1, min_lr_ratio: 0.05}
    logging_steps: 200
    eval_strategy: steps
    eval_steps: 5000
    save_steps: 5000
  # The paper has neither of these: it judges and rewards with the published evaluator. Their settings are ours.
  evaluator: &encoder
    architecture: convolutional
    hidden_size: 512
    embedding_size: 128
    max_steps: 20000
    per_device_train_batch_size: 128
    per_device_eval_batch_size: 128
    learning_rate: 3e-4
    weight_decay: 0.05
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 1000
    save_steps: 1000
  reward_encoder:
    <<: *encoder
    architecture: recurrent
  sft:
    model_name_or_path: Qwen/Qwen3-4B-Instruct-2507
    dtype: bfloat16
    prompt_template: "Write a motion that matches this description: {caption}\n"
    # The paper's reasoning was written by a large model. To use such a file, name it here, and its VQ-VAE above.
    reasoning: templated
    refinement_share: 0.2
    lora_r: 64
    lora_alpha: 64
    lora_dropout: 0.1
    num_train_epochs: 500
    per_device_train_batch_size: 6
    learning_rate: 1e-5
    lr_scheduler_type: constant
    logging_steps: 100
    # The paper validates every third epoch.
    eval_strategy: epoch
    eval_delay: 70
  grpo:
    # `physical` is the paper's. On small models it made every metric worse, and `foot` did not.
    reward_funcs: [format, physical, consistency]
    reward_weights: [0.2, 0.5, 0.5]
    reward_normalization: [group, group, group]
    num_train_epochs: 3
    num_generations: 8
    num_generations_eval: 1
    per_device_train_batch_size: 8
    temperature: 0.9
    epsilon: 0.2
    beta: 0.02
    loss_type: grpo
    learning_rate: 1e-5
    lr_scheduler_type: constant
    logging_steps: 100
    eval_strategy: steps
    eval_steps: 2000
evaluation:
  repeats: 20
