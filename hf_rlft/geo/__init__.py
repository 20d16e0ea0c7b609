"""Active geo-localization: find a pictured goal on a grid of aerial patches (GOMAA-Geo, arXiv 2406.01917).

INPUT is an aerial image, or `drawn`, to a picture of the search. It takes --start CELL, --goal CELL, --row N, --column
N, and --goal_image FILE, --goal_photo FILE or --goal_text TEXT.
"""

from typing import TYPE_CHECKING

from hf_rlft.catalog import lazy_exports

if TYPE_CHECKING:
    from hf_rlft.geo.configs import GASPConfig, GeoPPOConfig
    from hf_rlft.geo.data.images import draw_landscape
    from hf_rlft.geo.data.loading import READER, load_data
    from hf_rlft.geo.data.settings import GeoDataConfig
    from hf_rlft.geo.evaluation.metric import GeoMetrics
    from hf_rlft.geo.evaluation.results import evaluate_models
    from hf_rlft.geo.modeling import GeoAgent, GeoAgentConfig
    from hf_rlft.geo.pipeline import PIPELINE, GeoSearch, Search, generate, report_samples
    from hf_rlft.geo.rewards import GeoSearchEnv, dense_reward, sparse_reward
    from hf_rlft.geo.trainer import GASPTrainer, GeoPPOTrainer

__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)
