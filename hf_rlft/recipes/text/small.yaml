# GRPO teaches SmolLM2-135M-Instruct to give a chat's speakers and its last speaker as JSON, on 2 CPU cores.
#   hf-rlft run text/small --data PATH --output_dir DIR
# PATH holds SAMSum, or any chats of `Name: text` lines in a column `dialogue` or `document`.
system: text
seed: 0
note: >-
  Training and validation use only the short chats. The results are on a random sample of whole chats, of any length. `first_two` names the
  first two speakers, and says that the second speaks last.
prepare:
  task: speakers
stages:
  grpo:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    json_schema:
      type: object
      properties:
        speakers:
          type: array
          items: {type: string, minLength: 1, maxLength: 24}
          minItems: 1
          maxItems: 8
        last: {type: string, minLength: 1, maxLength: 24}
      required: [speakers, last]
      additionalProperties: false
    # A part of the answer earns a part of the reward, so that few groups are all alike.
    reward_funcs: [json_match, exact_match]
    use_peft: true
    lora_r: 16
    lora_alpha: 32
    lora_target_modules: [all-linear]
    max_prompt_length: 140
    max_completion_length: 32
    # At a temperature of 1 and a higher rate, the policy soon stops trying anything but the first two names.
    temperature: 1.3
    num_generations: 6
    num_generations_eval: 1
    per_device_train_batch_size: 36
    per_device_eval_batch_size: 32
    max_steps: 60
    learning_rate: 3e-4
    activation_checkpointing: false
    logging_steps: 1
    eval_strategy: steps
    eval_steps: 15
    validation_examples: 64
    load_best_model_at_end: false
evaluation:
  max_examples: 300
  reward_funcs: [json_format]
  baselines: [first_two]
  # Room for the longest answer that the schema allows, so that none is cut.
  max_completion_length: 1024
