"""Geo-localization, as the core sees it."""

from hf_rlft.geo import configs, pipeline, stages
from hf_rlft.geo.checks import check
from hf_rlft.geo.data.config import GeoDataConfig
from hf_rlft.geo.data.drawn import DRAWN, drawn_images
from hf_rlft.geo.data.rows import COLUMNS
from hf_rlft.geo.data.sources import read_raw
from hf_rlft.geo.evaluation.rows import evaluate
from hf_rlft.runs.system import Stage, System

SYSTEM = System(
    name="geo",
    stages={
        "gasp": Stage(configs.GASPConfig, stages.gasp, makes_model=True),
        "ppo": Stage(configs.GeoPPOConfig, stages.ppo, needs=("gasp",), makes_model=True),
    },
    evaluation_config=configs.EvaluationConfig,
    data_config=GeoDataConfig,
    generate_config=configs.GenerateConfig,
    built_in_data={DRAWN: drawn_images},
    read_raw=read_raw,
    columns=tuple(COLUMNS),
    check=check,
    evaluate=evaluate,
    load=pipeline.GeoSearch,
    generate=pipeline.generate,
    samples=pipeline.samples,
    higher_is_better={"success_ratio": True},
    usage=(
        'from hf_rlft import load\n\nsearch = load("{model}")("drawn")  # Or the path of an aerial image.\n'
        'search.save("search.png")'
    ),
)
