# Motion to text on HumanML3D or KIT-ML, with MoRL's settings. It needs a large GPU, and has not been run.
# It goes on from a run of motion/humanml3d or motion/kit, and its model serves both tasks.
#   hf-rlft run motion/captioning --data PATH --sft.start_from RUN --output_dir DIR
system: motion
seed: 0
# The published loaders pass over any clip that they cannot read. We list those that are left out.
skip_invalid: true
note: ROUGE-L and BERTScore are not counted quite as in papers, as the meaning of each metric explains.
stages:
  sft:
    task: m2t
    start_from: outputs/humanml3d
    prompt_template: "Describe this motion: {motion}\n"
    reasoning: templated
    refinement_share: 0.2
    # This goes on from a copy of the text-to-motion adapter. For the paper's rank of 32, from zero, set `new_adapter`.
    max_caption_length: 160
    num_train_epochs: 10
    per_device_train_batch_size: 6
    learning_rate: 1e-5
    lr_scheduler_type: constant
    logging_steps: 100
    eval_strategy: epoch
  grpo:
    task: m2t
    reward_funcs: [semantic, coherence]
    reward_weights: [0.5, 0.8]
    reward_normalization: [group, group]
    reward_options:
      semantic: {model: microsoft/deberta-v3-base, max_length: 128, batch_size: 16}
      coherence: {model: cross-encoder/nli-deberta-v3-large, max_length: 256, batch_size: 16}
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
  bertscore_baseline: 0.3522
