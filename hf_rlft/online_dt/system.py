"""The Online Decision Transformer, as the core sees it."""

from hf_rlft.online_dt import configs, pipeline, stages
from hf_rlft.online_dt.checks import check
from hf_rlft.online_dt.data.cartpole import CARTPOLE, drifting_cartpole
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.data.rows import COLUMNS
from hf_rlft.online_dt.data.sources import read_named, read_raw
from hf_rlft.online_dt.data.tables import convert
from hf_rlft.online_dt.evaluation import evaluate
from hf_rlft.online_dt.modeling.saving import OPTIMIZERS
from hf_rlft.runs.system import Stage, System

_AFTER_OFFLINE = ("offline",)

SYSTEM = System(
    name="online_dt",
    stages={
        "offline": Stage(configs.OfflineConfig, stages.offline, makes_model=True),
        "further_offline": Stage(
            configs.FurtherOfflineConfig, stages.further_offline, _AFTER_OFFLINE, makes_model=True
        ),
        "online": Stage(configs.OnlineConfig, stages.online, _AFTER_OFFLINE, makes_model=True),
    },
    evaluation_config=configs.EvaluationConfig,
    data_config=EpisodeDataConfig,
    generate_config=configs.GenerateConfig,
    built_in_data={CARTPOLE: drifting_cartpole},
    read_raw=read_raw,
    read_named=read_named,
    convert=convert,
    columns=tuple(COLUMNS),
    check=check,
    evaluate=evaluate,
    finish_model=lambda copy, final_path: (copy / OPTIMIZERS).unlink(missing_ok=True),
    load=pipeline.Policy,
    generate=pipeline.generate,
    samples=pipeline.samples,
    higher_is_better={"return": True},
    usage=(
        'from hf_rlft import load\n\npolicy = load("{model}")\nenv = policy.make_env()\n'
        "(observation, _), reward, done = env.reset(seed=0), 0.0, False\npolicy.reset()\nwhile not done:\n"
        "    observation, reward, terminated, truncated, _ = env.step(policy.act(observation, reward))\n"
        "    done = terminated or truncated"
    ),
)
