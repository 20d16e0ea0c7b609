"""The method, stage by stage: both bots imitate human dialogs, then play with each other."""

from hf_rlft import dialog
from hf_rlft.dialog import DialogBots, DialogRefitTrainer, DialogRLTrainer, DialogSFTTrainer
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Stage, System


def sft(run: Run, config: dialog.DialogSFTConfig) -> None:
    """Learn to ask and to answer as people do, and to guess the image from what was said."""
    bots = DialogBots.from_dataset(run.data["train"], config, gallery=run.data["validation"])
    trainer = DialogSFTTrainer(bots, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def refit(run: Run, config: dialog.DialogRLConfig) -> None:
    """The control: self-play with both policies held still. What `rl` gains beyond this comes from what is said."""
    bots = DialogBots.from_pretrained(run.output_of("sft"))
    trainer = DialogRefitTrainer(bots, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def rl(run: Run, config: dialog.DialogRLConfig) -> None:
    """Take over from the humans after a few rounds, and learn to say what brings the guess nearer."""
    bots = DialogBots.from_pretrained(run.output_of("sft"))
    trainer = DialogRLTrainer(bots, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


SYSTEM = System(
    **vars(dialog.READER),
    **vars(dialog.PIPELINE),
    stages={
        "sft": Stage(dialog.DialogSFTConfig, sft, makes_model=True),
        "rl": Stage(dialog.DialogRLConfig, rl, needs=("sft",), makes_model=True),
        "refit": Stage(dialog.DialogRLConfig, refit, needs=("sft",), makes_model=True, control_of="rl"),
    },
    evaluation_config=dialog.EvaluationConfig,
    check=dialog.check_recipe,
    evaluate=dialog.evaluate_models,
    higher_is_better={"percentile_rank": True, "repeated_questions": False},
    samples=dialog.report_samples,
    usage=(
        "from hf_rlft import load\n\n# Or a picture with its caption, or an image id with its data.\n"
        'print(load("{model}")("drawn"))'
    ),
)
