"""Visual dialog, as the core sees it."""

from hf_rlft.dialog import configs, pipeline, stages
from hf_rlft.dialog.checks import check
from hf_rlft.dialog.data.config import DialogDataConfig
from hf_rlft.dialog.data.drawn import DRAWN, drawn_dialogs
from hf_rlft.dialog.data.rows import COLUMNS
from hf_rlft.dialog.data.sources import read_raw
from hf_rlft.dialog.evaluation.rows import evaluate
from hf_rlft.runs.system import Stage, System

SYSTEM = System(
    name="dialog",
    stages={
        "sft": Stage(configs.DialogSFTConfig, stages.sft, makes_model=True),
        "rl": Stage(configs.DialogRLConfig, stages.rl, needs=("sft",), makes_model=True),
    },
    evaluation_config=configs.EvaluationConfig,
    data_config=DialogDataConfig,
    generate_config=configs.GenerateConfig,
    built_in_data={DRAWN: drawn_dialogs},
    read_raw=read_raw,
    columns=tuple(COLUMNS),
    check=check,
    evaluate=evaluate,
    higher_is_better={"percentile_rank": True, "repeated_questions": False},
    load=pipeline.DialogGame,
    generate=pipeline.generate,
    samples=pipeline.samples,
    usage=(
        "from hf_rlft import load\n\n# Or a picture with its caption, or an image id with its data.\n"
        'print(load("{model}")("drawn"))'
    ),
)
