"""The method, stage by stage: learn codes, learn two encoders, teach an LM the codes, then improve it by GRPO."""

from functools import partial
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig

from hf_rlft import motion
from hf_rlft.data.storage import MANIFEST, read_json
from hf_rlft.motion import MotionLM, MotionVQVAE, TextMotionEncoder, configs
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.made_up import made_up_like
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Card, Metric, Stage, System
from hf_rlft.tokens.text import UNTRAINED


def vqvae(run: Run, config: configs.VQVAEStageConfig) -> None:
    """Learn a codebook in which four frames are one code, or import the published one."""
    if config.pretrained:
        run.save(motion.import_vqvae(*config.published_paths).save_pretrained)
        return
    clips = motion.with_mirrors(run.data["train"]) if config.mirror else run.data["train"]
    model = MotionVQVAE.from_clips(clips, **config.model_settings)
    trainer = motion.MotionVQVAETrainer(model, config, train_dataset=clips, eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def evaluator(run: Run, config: configs.EvaluatorStageConfig) -> None:
    """Learn the judge, or import the published one."""
    if config.pretrained:
        run.save(motion.import_evaluator(*config.published_paths).save_pretrained)
    else:
        encoder(run, config)


def encoder(run: Run, config: configs.EncoderStageConfig) -> None:
    """Learn to match captions and motions. A recipe does this twice, so that RL cannot tune a policy to its judge."""
    clips = motion.with_mirrors(run.data["train"]) if config.mirror else run.data["train"]
    model = TextMotionEncoder.from_clips(clips, device=config.device, **config.model_settings)
    trainer = motion.TextMotionEncoderTrainer(model, config, train_dataset=clips, eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def sft(run: Run, config: configs.SFTStageConfig) -> None:
    """Teach an LM to answer each caption with its clip's codes, or each clip's codes with a caption."""
    clips, earlier = run.data["train"], configs.starting_stage(run.stage, run.stages)
    adapter = LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=config.lora_target_modules,
    )
    if config.start_from or earlier:
        start = find_model(config.start_from).folder if config.start_from else run.output_of(str(earlier))
        model = MotionLM.from_pretrained(start, is_trainable=True)
        model = model.with_new_adapter(adapter) if config.new_adapter else model
    else:
        model = MotionLM.from_clips(
            clips,
            MotionVQVAE.from_pretrained(run.output_of("vqvae")),
            config.model_name_or_path,
            adapter,
            dtype=config.dtype,
            num_hidden_layers=config.num_hidden_layers,
            extra_texts=motion.reasoning_texts([clips], config) if config.model_name_or_path == UNTRAINED else [],
        )
        model.evaluator = motion.load_encoder(run.output_of("evaluator"))
    trainer = motion.MotionSFTTrainer(model, config, train_dataset=clips, eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer, lambda folder: motion.pack_reward_encoder(folder, run.output_of(run.stage), model.source))


def grpo(run: Run, config: configs.GRPOStageConfig | configs.PPOStageConfig) -> None:
    """Improve the SFT model on its own samples, while keeping close to it. `ppo` differs only in its trainer."""
    start = run.output_of(str(configs.starting_stage(run.stage, run.stages)))
    # It brings the run's evaluator and reward encoder with it.
    model = MotionLM.from_pretrained(start, is_trainable=True, task=config.task)
    kind = motion.MotionPPOTrainer if isinstance(config, configs.PPOStageConfig) else motion.MotionGRPOTrainer
    trainer = kind(model, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer, lambda folder: motion.pack_reward_encoder(folder, run.output_of(run.stage), start))


def card(folder: Path, held_out: Dataset, is_built_in: bool) -> Card:
    """The sample is the motion for a made-up sentence in the captions' language."""
    model = motion.TextToMotion(folder)
    if read_json(folder / MANIFEST).get("task") == "m2t":
        return _captioning_card(model)
    sentence = made_up_like(caption for captions in held_out[:32]["captions"] for caption in captions).sentence
    layout = model.model.layout
    longest = layout.seconds_per_code * layout.max_clip_codes
    settings = {"duration": min(3.0, longest), "seed": 0} if longest else {"seed": 0}
    arguments = ", ".join(f"{name}={value:g}" for name, value in settings.items())

    def sample(home: Path) -> Path:
        model(sentence, **settings).save(path := home / "sample.gif")
        return path

    return Card(
        "A text-to-motion model",
        "text-to-3d",
        "It turns a sentence into the motion of a human skeleton."
        + (f" It has learned to take a `duration` of up to {longest:g} seconds." if longest else ""),
        f'from hf_rlft import load\n\nanimate = load("{{model}}")\nmotion = animate({sentence!r}, {arguments})\n'
        'motion.save("walk.gif")  # Or .glb, .bvh, .mp4, .npz or .npy.',
        [
            "The model knows only the actions and the language of its training captions.",
            "It moves one body, with no fingers, face or objects. Nothing simulates physics, so feet can slide.",
        ],
        sample,
        "The sentence is made up.",
    )


def _captioning_card(model: motion.TextToMotion) -> Card:
    """The snippet needs no file, since the model's own codebook makes a clip for its skeleton."""
    return Card(
        "A motion captioning model",
        "other",
        "It describes the motion of a human skeleton in a sentence.",
        'from hf_rlft import load\n\nmodel = load("{model}")\n'
        "clip = model.decode([0] * 10)  # A stand-in. Pass the path of your own .bvh or .npy file.\n"
        "print(model(clip))",
        ["The model knows only the actions and the language of its training captions, and may name the wrong action."],
        lambda home: model(model.decode([0] * 10)),
        "The clip is made up: it is the first code of the model's codebook, ten times over.",
    )


METRICS = {
    "r_precision_top1": Metric(
        "higher",
        "How often a caption's own motion is the nearest to it, as the evaluator sees them, in a pool of 32. A smaller "
        "split is one pool.",
        is_main=True,
    ),
    "r_precision_top3_over_sft_tuned": Metric(
        "higher",
        "`r_precision_top3` minus that of the SFT model under its best sampler, paired by clip.",
        rival="sft_tuned",
    ),
    "r_precision_topNUMBER": Metric(
        "higher", "How often a caption's own motion is among the NUMBER nearest to it, in a pool of up to 32."
    ),
    "matching_score": Metric("lower", "The mean distance from a caption to its motion, as the evaluator sees them."),
    "instruction_accuracy": Metric(
        "higher",
        "The share of measurable instructions that are followed, by geometry alone: which way to go or turn, which "
        "hand or foot, jumping, crouching, and running against walking. Rules find them in English captions. Captions "
        "and rules both err, so read it beside `real` and `random`. It is never a reward.",
    ),
    "fid": Metric(
        "lower",
        "The Fréchet distance to the split's real clips, on the evaluator's embeddings. It depends on the number of "
        "clips, and for `real` it is that of as many training clips.",
        is_main=True,
    ),
    "diversity": Metric(None, "The mean distance between the motions for two clips. It should be near `real`'s."),
    "multimodality": Metric("higher", "The mean distance between two motions for one caption."),
    "foot_skating": Metric(
        "lower",
        "The share of steps in which a toe under 5 cm moves faster than 0.5 m/s. A low swinging toe counts, so real "
        "motion scores above 0.",
        is_main=True,
    ),
    "contact_share": Metric(
        None, "The share of steps with a toe on the ground. Floating would lower `foot_skating`, and show here."
    ),
    "length": Metric(None, "The mean number of frames. Stopping early would lower `foot_skating`, and show here."),
    "valid_rate": Metric("higher", "The share of completions that decode to a motion."),
    "gap_foot_skating": Metric("lower", "`foot_skating` within a filled gap."),
    "join_ratio": Metric(
        "lower", "The largest step of any joint within three frames of a gap's ends, over the largest elsewhere."
    ),
    "reconstruction_error": Metric(
        "lower", "The VQ-VAE's mean error of a joint in metres, relative to the root and its heading."
    ),
    "codebook_use": Metric("higher", "The share of the VQ-VAE's codes that the split uses."),
    "bleu_NUMBER": Metric("higher", "Corpus BLEU-NUMBER from 0 to 1, on lower-case words with no punctuation."),
    "rouge_l": Metric(
        "higher",
        "ROUGE-L F1 with stemming, against the nearest reference. Captioning papers weigh recall more.",
        is_main=True,
    ),
    "cider": Metric(
        "higher",
        "CIDEr-D from 0 to 10, weighted by the split's own references. Papers print 100 times this.",
        is_main=True,
    ),
    "bertscore": Metric("higher", "BERTScore F1 with no idf, against the nearest reference."),
    "words": Metric(None, "The mean length of a caption, in words."),
    "seconds": Metric("lower", "The time to sample one output, on the machine that ran the evaluation."),
}
ROWS = {
    "real": "The split's own clips.",
    "random": "A baseline: training clips picked at random, whatever the caption. Being real, they have a low `fid`.",
    "vqvae": "The split's clips after a round trip through the codebook.",
    "prior": "A baseline: the commonest training caption, for every clip.",
    "nearest": "A baseline: the caption of each clip's nearest training clip, as the evaluator sees them.",
    "sft": "The model after supervised fine-tuning.",
    "grpo": "The model after GRPO.",
    "ppo": "The model after PPO.",
    "t2m_sft": "The text-to-motion model after supervised fine-tuning, in a recipe that also trains captioning.",
    "t2m_grpo": "That text-to-motion model after GRPO.",
    "NAME_tuned": "A control: `NAME` with the temperature and the guidance scale that do best on the validation split.",
    "true_duration": "The last model, asked for each clip's own duration.",
    "interpolated": "A baseline: each clip that is long enough, with a straight line through its middle two seconds.",
    "filled": "The same gap as in `interpolated`, filled by the last model from the caption.",
    "best_of_n": "The last model's best sample by its own rewards, of as many as `chain_of_motion` draws.",
    "chain_of_motion": "The last model, when it samples several candidates in each round and goes on from the best.",
}

SYSTEM = System(
    **vars(motion.READER),
    **vars(motion.PIPELINE),
    # A stage's place here gives it its seed, so new ones go last.
    stages={
        "vqvae": Stage(configs.VQVAEStageConfig, vqvae),
        "evaluator": Stage(configs.EvaluatorStageConfig, evaluator),
        "reward_encoder": Stage(configs.RewardEncoderStageConfig, encoder),
        **{
            name: Stage(config, function, partial(configs.earlier_stages, name), makes_model=True, shards=True)
            for name, config, function in (
                ("sft", configs.SFTStageConfig, sft),
                ("grpo", configs.GRPOStageConfig, grpo),
                ("t2m_sft", configs.SFTStageConfig, sft),
                ("t2m_grpo", configs.GRPOStageConfig, grpo),
                ("ppo", configs.PPOStageConfig, grpo),
            )
        },
    },
    evaluation_config=motion.EvaluationConfig,
    check=motion.check_recipe,
    evaluate=motion.evaluate_models,
    finish_model=motion.pack_reward_encoder,
    samples=motion.report_samples,
    card=card,
    metrics=METRICS,
    rows=ROWS,
    annotate=motion.annotate,
    checks=("format",),
)
