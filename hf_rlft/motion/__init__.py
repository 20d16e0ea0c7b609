"""Text to motion: VQ motion tokens in a pretrained LM, trained by SFT and then GRPO (MoRL, arXiv 2602.14534).

INPUT is a sentence, a .txt file or a table of sentences, or - for stdin. The output is a .gif, .mp4, .glb, .bvh, .npz
or .npy file. If INPUT is a .bvh or .npy clip, the model captions it. The flags are --duration SECONDS,
--num_return_sequences N, --best_of N, --start CLIP, --end CLIP, --loop, --in_place, --foot_lock, --sequence (for
"walks; sits down") with --durations "[3, 2]", --fps N, --rig FILE (your .bvh or .glb skeleton), --temperature T,
--top_k K, --top_p P, --guidance_scale S and --chain_of_motion.
"""

from typing import TYPE_CHECKING

from hf_rlft.catalog import lazy_exports

if TYPE_CHECKING:
    from hf_rlft.motion.configs import (
        EvaluationConfig,
        MotionGRPOConfig,
        MotionPPOConfig,
        MotionSFTConfig,
        MotionVQVAETrainingConfig,
        TextMotionEncoderTrainingConfig,
    )
    from hf_rlft.motion.data.dataset import with_mirrors
    from hf_rlft.motion.data.features import features_to_joints, joints_to_features
    from hf_rlft.motion.data.output import Motion
    from hf_rlft.motion.data.procedural import procedural_clips
    from hf_rlft.motion.data.reading import MotionDataConfig
    from hf_rlft.motion.data.sources import READER, load_data
    from hf_rlft.motion.evaluation.metric import MotionMetrics
    from hf_rlft.motion.evaluation.results import evaluate_models
    from hf_rlft.motion.modeling.encoder import TextMotionEncoder, TextMotionEncoderConfig
    from hf_rlft.motion.modeling.folder import pack_reward_encoder
    from hf_rlft.motion.modeling.lm import MotionLM
    from hf_rlft.motion.modeling.published import import_evaluator, import_vqvae, load_encoder
    from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig
    from hf_rlft.motion.pipeline.app import launch_app
    from hf_rlft.motion.pipeline.command import PIPELINE, generate_files, report_samples
    from hf_rlft.motion.pipeline.settings import GenerateConfig
    from hf_rlft.motion.pipeline.text_to_motion import TextToMotion
    from hf_rlft.motion.rewards import (
        CaptionConsistency,
        Coherence,
        Consensus,
        Consistency,
        Duration,
        Foot,
        FootSkating,
        Format,
        Physical,
        Seam,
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
