"""Text to motion: VQ motion tokens in a pretrained LM, trained by SFT and then GRPO (MoRL, arXiv 2602.14534).

INPUT is a sentence, a .txt file with one on each line, or - for stdin, to .gif, .mp4, .glb, .bvh, .npz or .npy; or a
.bvh or .npy file to caption. It takes --fps N, --rig FILE (your .bvh or .glb skeleton), --temperature T, and
--chain_of_motion with --rounds N and --candidates N.
"""

from typing import TYPE_CHECKING

from hf_rlft.catalog import lazy_exports

if TYPE_CHECKING:
    from hf_rlft.motion.configs import (
        EvaluationConfig,
        GenerateConfig,
        MotionGRPOConfig,
        MotionPPOConfig,
        MotionSFTConfig,
        MotionVQVAETrainingConfig,
        TextMotionEncoderTrainingConfig,
    )
    from hf_rlft.motion.data.clips import with_mirrors
    from hf_rlft.motion.data.features import features_to_joints, joints_to_features
    from hf_rlft.motion.data.output import Motion
    from hf_rlft.motion.data.procedural import procedural_clips
    from hf_rlft.motion.data.reading import MotionDataConfig
    from hf_rlft.motion.data.sources import READER, load_data
    from hf_rlft.motion.evaluation.metric import MotionMetrics
    from hf_rlft.motion.evaluation.results import evaluate_models
    from hf_rlft.motion.modeling.encoder import TextMotionEncoder, TextMotionEncoderConfig
    from hf_rlft.motion.modeling.lm import MotionLM, pack_reward_encoder
    from hf_rlft.motion.modeling.published import import_evaluator, import_vqvae, load_encoder
    from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig
    from hf_rlft.motion.pipeline import TextToMotion, generate_files, report_samples
    from hf_rlft.motion.rewards import (
        CaptionConsistency,
        Coherence,
        Consensus,
        Consistency,
        Foot,
        FootSkating,
        Format,
        Physical,
        Semantic,
        Sides,
    )
    from hf_rlft.motion.trainer.checks import check_recipe
    from hf_rlft.motion.trainer.examples import annotate, reasoning_texts
    from hf_rlft.motion.trainer.trainers import (
        MotionGRPOTrainer,
        MotionPPOTrainer,
        MotionSFTTrainer,
        MotionVQVAETrainer,
        TextMotionEncoderTrainer,
    )

__getattr__, __dir__, __all__ = lazy_exports(__name__, __file__)
