"""The method, stage by stage: both bots imitate human dialogs, then play with each other."""

import torch

from hf_rlft.dialog.configs import DialogRLConfig, DialogSFTConfig
from hf_rlft.dialog.data.corpus import Corpus
from hf_rlft.dialog.data.rows import targets_of
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.building import new_bots
from hf_rlft.dialog.modeling.saving import load_bots, save_bots
from hf_rlft.dialog.trainer.rl import SelfPlayTrainer
from hf_rlft.dialog.trainer.supervised import DialogTrainer
from hf_rlft.runs.run import Run

_GALLERY_SIZE = 999


def sft(run: Run, config: DialogSFTConfig) -> None:
    """Learn to ask and to answer as people do, and to guess the image from what was said."""
    gallery = torch.tensor(targets_of(run.data["validation"])[:_GALLERY_SIZE])
    bots = new_bots(config, run.data["train"], gallery)
    train, validation = _corpora(run, bots, config.validation_examples)
    if bots.reads_words:
        bots.questioner.head.fit(train.dialogs, train.targets, bots.config.word_penalties)
    run.train(DialogTrainer(bots, config, train, validation))
    run.save(lambda folder: save_bots(bots, folder, run.stage))


def rl(run: Run, config: DialogRLConfig) -> None:
    """Take over from the humans after a few rounds, and learn to say what brings the guess nearer."""
    bots = load_bots(run.output_of("sft"))
    bots.part_lms()
    run.train(SelfPlayTrainer(bots, config, *_corpora(run, bots, config.validation_examples)))
    run.save(lambda folder: save_bots(bots, folder, run.stage))


def _corpora(run: Run, bots: DialogBots, validation_examples: int) -> tuple[Corpus, Corpus]:
    validation = run.data["validation"].take(min(validation_examples, len(run.data["validation"])))
    return Corpus(run.data["train"], bots.vocabulary), Corpus(validation, bots.vocabulary)
