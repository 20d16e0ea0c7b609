import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

from hf_rlft.motion.data.clips import Windows, iter_features
from hf_rlft.motion.data.features import feature_statistics
from hf_rlft.motion.evaluation.motions import measure_vqvae
from hf_rlft.motion.modeling.encoder import TextMotionEncoder, TextMotionEncoderConfig
from hf_rlft.motion.modeling.vqvae import EMAQuantizer, MotionVQVAE, MotionVQVAEConfig
from tests.motion.clips import splits

CLIPS = list(iter_features(splits()["train"]))


def test_the_default_vqvae_has_t2m_gpts_size():
    with torch.device("meta"):
        model = MotionVQVAE(MotionVQVAEConfig())

    sizes = [sum(p.numel() for p in part.parameters()) for part in (model.encoder, model.decoder)]

    assert sizes == [9_587_200, 9_849_607]


def test_codes_follow_a_moving_average_and_a_dead_one_is_replaced():
    quantizer = EMAQuantizer(size=2, dim=1, decay=0.5, reset_below=1.0)
    quantizer.codebook, quantizer.counts = torch.tensor([[0.0], [100.0]]), torch.tensor([2.0, 1.0])

    assert quantizer(torch.tensor([[4.0], [4.0]])).tolist() == [[0], [0]]

    # (0.5 × 0 + 0.5 × 8) / (0.5 × 2 + 0.5 × 2); the other's count fell to 0.5, so it became an encoder output.
    assert_close(quantizer.codebook, torch.tensor([[2.0], [4.0]]), atol=0.05, rtol=0)
    before = quantizer.codebook.clone()
    quantizer.eval()(torch.tensor([[9.0]]))
    assert torch.equal(quantizer.codebook, before)


def test_the_vqvae_learns_to_rebuild_held_out_clips_and_reloads(tmp_path):
    torch.manual_seed(0)
    model = MotionVQVAE(MotionVQVAEConfig(hidden_size=32, codebook_size=32, codebook_dim=16, reset_below=0.2))
    model.mean, model.std = map(torch.from_numpy, feature_statistics(CLIPS))
    held_out = list(iter_features(splits()["test"]))
    before = measure_vqvae(model, held_out)[1]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, betas=(0.9, 0.99))
    for _ in range(10):
        for batch in torch.utils.data.DataLoader(Windows(CLIPS, 32), 16, shuffle=True):
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    rebuilt, after = measure_vqvae(model.eval(), held_out)
    model.save_pretrained(tmp_path)

    assert after["reconstruction_error"].value < 0.75 * before["reconstruction_error"].value
    assert after["codebook_use"].value > 0.6
    assert_allclose(measure_vqvae(MotionVQVAE.from_pretrained(tmp_path), held_out)[0][0], rebuilt[0])


def test_windows_cover_every_clip_that_is_long_enough():
    clips = [np.arange(5.0), np.arange(2.0), np.arange(10.0, 14)]

    windows = Windows(clips, 4)

    assert [windows[index]["features"][0] for index in range(len(windows))] == [0, 1, 10]


@pytest.mark.parametrize("architecture", ["convolutional", "recurrent"])
def test_an_embedding_does_not_depend_on_its_batch_or_a_reload(architecture, tmp_path):
    model = TextMotionEncoder(
        TextMotionEncoderConfig(architecture=architecture, words=["a", "walks"], hidden_size=8)
    ).eval()
    model.save_pretrained(tmp_path)
    captions, clips = ["A robot walks, walks.", "walks", "?"], [CLIPS[0], CLIPS[1][:18], CLIPS[2][:4]]
    reloaded = TextMotionEncoder.from_pretrained(tmp_path)

    assert_allclose(
        model.embed_captions(captions), [reloaded.embed_captions([text])[0] for text in captions], atol=1e-5
    )
    assert_allclose(model.embed_motions(clips), [reloaded.embed_motions([clip])[0] for clip in clips], atol=1e-5)
