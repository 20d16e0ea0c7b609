import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.functional import conv1d, layer_norm, leaky_relu, linear

from hf_rlft.errors import InputError
from hf_rlft.motion.modeling.encoder import TextMotionEncoder, TextMotionEncoderConfig
from hf_rlft.motion.modeling.published import PublishedEvaluator, import_evaluator, import_vqvae, load_encoder
from hf_rlft.motion.modeling.published_evaluator import guess_tags
from hf_rlft.motion.modeling.vqvae import MotionVQVAE

WORDS = ["unk", "sos", "eos", "a", "person", "walk", "left", "and", "wave", "slowly", "step", "carry", "box", "foot"]
META = "VQVAEV3_CB1024_CMT_H1024_NRES3/meta"


def layers(shapes):
    """Return a random weight and bias for each name."""
    generator, state = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        weight, bias = (name.format(kind) if "{}" in name else f"{name}.{kind}" for kind in ("weight", "bias"))
        state[weight] = (torch.rand(shape, generator=generator) - 0.5) * 3 / np.prod(shape[1:]) ** 0.5
        state[bias] = torch.rand(shape[0], generator=generator) - 0.5
    return state


def write_statistics(folder, width):
    folder.mkdir(parents=True, exist_ok=True)
    mean, std = np.linspace(-1, 1, width), np.linspace(0.5, 2, width)
    np.save(folder / "mean.npy", mean)
    np.save(folder / "std.npy", std)
    return mean.astype("float32"), std.astype("float32")


def write_vqvae(home, features=263, width=8, codes=16):
    shapes = {"encoder.model.0": (width, features, 3), "decoder.model.6": (features, width, 3)}
    shapes |= dict.fromkeys(("encoder.model.4", "decoder.model.0", "decoder.model.4"), (width, width, 3))
    for block in (2, 3):
        shapes |= {f"encoder.model.{block}.0": (width, width, 4), f"decoder.model.{block}.2": (width, width, 3)}
        for residual in (f"encoder.model.{block}.1", f"decoder.model.{block}.0"):
            for depth in range(3):
                shapes[f"{residual}.model.{depth}.conv1"] = (width, width, 3)
                shapes[f"{residual}.model.{depth}.conv2"] = (width, width, 1)
    codebook = torch.randn(codes, width, generator=torch.Generator().manual_seed(1))
    state = {**layers(shapes), "quantizer.codebook": codebook}
    path = home / "pretrained/VQVAE/net_last.pth"
    path.parent.mkdir(parents=True)
    torch.save({"net": {f"vqvae.{key}": value for key, value in state.items()}}, path)
    return path, state, write_statistics(home / "checkpoints" / {263: "t2m", 251: "kit"}[features] / META, features)


def write_evaluator(home, features=263, width=4, word=6):
    def recurrent(inputs, size):
        shapes = {"input_emb": (size, inputs), "output_net.0": (size, 2 * size), "output_net.1": (size,)}
        shapes |= {f"gru.{{}}_{gate}_l0{way}": (3 * size, size) for gate in ("ih", "hh") for way in ("", "_reverse")}
        hidden = torch.linspace(-1, 1, 2 * size).reshape(2, 1, size)
        return {**layers({**shapes, "output_net.3": (width, size)}), "hidden": hidden}

    movement = {"main.0": (width, features - 4, 4), "main.3": (width, width, 4), "out_net": (width, width)}
    state = {
        "movement_encoder": layers(movement),
        "motion_encoder": recurrent(width, 2 * width),
        "text_encoder": recurrent(word, width) | layers({"pos_emb": (word, 15)}),
        "epoch": 28,
    }
    path = home / "checkpoints" / {263: "t2m", 251: "kit"}[features] / "text_mot_match/model/finest.tar"
    path.parent.mkdir(parents=True)
    torch.save(state, path, _use_new_zipfile_serialization=False)
    vectors = np.random.default_rng(0).normal(size=(len(WORDS), word))
    (home / "glove").mkdir()
    np.save(home / "glove/our_vab_data.npy", vectors[::-1])
    (home / "glove/our_vab_idx.pkl").write_bytes(pickle.dumps({w: len(WORDS) - 1 - n for n, w in enumerate(WORDS)}))
    return path, state, write_statistics(path.parents[2] / META, features), torch.tensor(vectors).float()


def apply(function, state, name, inputs, **options):
    return function(inputs, state[f"{name}.weight"], state[f"{name}.bias"], **options)


def residuals(state, name, x):
    for depth, gap in enumerate((9, 3, 1)):
        inner = apply(conv1d, state, f"{name}.model.{depth}.conv1", x.relu(), padding=gap, dilation=gap)
        x = x + apply(conv1d, state, f"{name}.model.{depth}.conv2", inner.relu())
    return x


def two_way_gru(state, steps):
    """Write the GRU's equations out, for one sequence."""
    steps, ends = apply(linear, state, "input_emb", steps), []
    for h, way, ordered in zip(state["hidden"][:, 0], ("", "_reverse"), (steps, steps.flip(0)), strict=True):
        for given in linear(ordered, state[f"gru.weight_ih_l0{way}"], state[f"gru.bias_ih_l0{way}"]):
            x_reset, x_keep, x_new = given.chunk(3)
            reset, keep, new = linear(h, state[f"gru.weight_hh_l0{way}"], state[f"gru.bias_hh_l0{way}"]).chunk(3)
            h = torch.lerp((x_new + (x_reset + reset).sigmoid() * new).tanh(), h, (x_keep + keep).sigmoid())
        ends.append(h)
    x = apply(linear, state, "output_net.0", torch.cat(ends))
    x = layer_norm(x, x.shape, state["output_net.1.weight"], state["output_net.1.bias"])
    return apply(linear, state, "output_net.3", leaky_relu(x, 0.2))


def random_clip(frames, features):
    return np.random.default_rng(frames).normal(size=(frames, features)).astype("float32") * 5


@pytest.mark.parametrize(("features", "width", "codes"), [(263, 512, 512), (251, 8, 1024)])
def test_an_imported_vqvae_computes_what_its_published_layers_do(tmp_path, features, width, codes):
    path, state, (mean, std) = write_vqvae(tmp_path, features, width, codes)
    clip = random_clip(48, features)
    x = apply(conv1d, state, "encoder.model.0", torch.tensor((clip - mean) / std).T, padding=1).relu()
    for block in ("encoder.model.2", "encoder.model.3"):
        x = residuals(state, f"{block}.1", apply(conv1d, state, f"{block}.0", x, stride=2, padding=1))
    nearest = torch.cdist(apply(conv1d, state, "encoder.model.4", x, padding=1).T, state["quantizer.codebook"]).argmin(
        1
    )
    x = apply(conv1d, state, "decoder.model.0", state["quantizer.codebook"][nearest].T, padding=1).relu()
    for block in ("decoder.model.2", "decoder.model.3"):
        x = apply(conv1d, state, f"{block}.2", residuals(state, f"{block}.0", x).repeat_interleave(2, 1), padding=1)
    x = apply(conv1d, state, "decoder.model.6", apply(conv1d, state, "decoder.model.4", x, padding=1).relu(), padding=1)

    import_vqvae(path).save_pretrained(tmp_path / "saved")
    model = MotionVQVAE.from_pretrained(tmp_path / "saved")

    assert len(state) == 67 and len(nearest.unique()) > 3
    assert width != 512 or model.num_parameters() == 9_587_200 + 9_849_607
    assert model.encode([clip]) == [nearest.tolist()]
    assert_allclose(model.decode([nearest.tolist()])[0], x.T.numpy() * std + mean, atol=1e-3)


@pytest.mark.parametrize(
    ("features", "width", "word", "lengths"), [(263, 512, 300, (8, 23)), (251, 4, 6, (4, 43, 192, 196, 208))]
)
def test_an_imported_evaluator_computes_what_its_published_layers_do(tmp_path, features, width, word, lengths):
    path, state, (mean, std), vectors = write_evaluator(tmp_path, features, width, word)
    clips = [random_clip(length, features) for length in lengths]
    # Each caption's rows of `WORDS` and its classes: Act for "walk", Loc for "left", OTHER for CCONJ and the unknown.
    captions = {
        "a/DET person/NOUN walk/VERB left/ADJ and/CCONJ zigzag/VERB": ([3, 4, 5, 6, 7, 0], [2, 1, 12, 9, 14, 14]),
        " ".join(["wave/VERB"] * 25): ([8] * 20, [0] * 20),
        "A person waves, slowly.": ([3, 4, 8, 9], [2, 1, 0, 13]),
    }

    def motion(clip):
        frames = len(clip) // 4 * 4
        x = torch.zeros(features - 4, max(frames, 196))
        x[:, :frames] = torch.tensor((clip - mean) / std)[:frames, :-4].T
        for name in ("main.0", "main.3"):
            x = leaky_relu(apply(conv1d, state["movement_encoder"], name, x, stride=2, padding=1), 0.2)
        return two_way_gru(
            state["motion_encoder"], apply(linear, state["movement_encoder"], "out_net", x.T)[: frames // 4]
        )

    def text(rows, classes):
        classes = apply(linear, state["text_encoder"], "pos_emb", torch.eye(15)[[14, *classes, 14]])
        return two_way_gru(state["text_encoder"], vectors[[1, *rows, 2]] + classes)

    import_evaluator(path).save_pretrained(tmp_path / "saved")
    model = load_encoder(tmp_path / "saved")

    assert isinstance(model, PublishedEvaluator) and model.reads_tags
    assert {file.name for file in (tmp_path / "saved").iterdir()} == {"config.json", "model.safetensors"}
    assert_allclose(model.embed_motions(clips), np.stack([motion(clip) for clip in clips]), atol=1e-4)
    assert_allclose(model.embed_motions(clips[:1])[0], motion(clips[0]), atol=1e-4)
    assert_allclose(
        model.embed_captions(list(captions)), np.stack([text(*own) for own in captions.values()]), atol=1e-4
    )


def test_plain_text_is_cut_to_lemmas():
    guessed = guess_tags("Someone carries boxes, stepped and is waving their feet counter-clockwise", WORDS)

    assert " ".join(map("/".join, guessed)) == (
        "someone/PRON carry/VERB box/NOUN step/VERB and/OTHER is/AUX wave/VERB their/DET "
        "foot/NOUN counterclockwise/NOUN"
    )


def test_our_own_encoder_loads_by_the_same_function(tmp_path):
    TextMotionEncoder(TextMotionEncoderConfig(words=["a"], hidden_size=4)).save_pretrained(tmp_path)

    assert type(model := load_encoder(tmp_path)) is TextMotionEncoder and not model.reads_tags


def test_a_models_own_statistics_win_and_the_data_sets_are_refused(tmp_path):
    path, *_ = write_vqvae(tmp_path)
    write_statistics(path.parent / "meta", 263)
    np.save(path.parent / "meta/mean.npy", np.full(263, 7.0))
    for name in ("Mean", "Std"):
        np.save(tmp_path / f"{name}.npy", np.ones(263))

    assert import_vqvae(path).mean[0] == 7
    assert import_vqvae(path, meta=tmp_path / "checkpoints/t2m" / META).mean[0] == -1
    with pytest.raises(InputError, match=r"not the data set's Mean\.npy"):
        import_vqvae(path, meta=tmp_path)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["checkpoints/t2m/text_mot_match/model/finest.tar", "glove/our_vab_idx.pkl"])
def test_no_pickle_is_executed(tmp_path, name):
    path, *_ = write_evaluator(tmp_path)
    (tmp_path / name).write_bytes(pickle.dumps({"unk": Touches(tmp_path / "ran")}, protocol=2))

    with pytest.raises(InputError, match=f"{name}.*plain data"):
        import_evaluator(path)
    assert not (tmp_path / "ran").exists()


def without_a_key(path):
    state = torch.load(path)
    del state["text_encoder"]["hidden"]
    torch.save(state, path)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("finest.tar", lambda path: path.unlink(), "no such file"),
        ("finest.tar", lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        ("finest.tar", lambda path: torch.save({"net": {}}, path), "no weights under 'movement_encoder'"),
        ("finest.tar", without_a_key, r"'text_encoder.hidden' is absent, but should be \(2, 1, 4\)"),
        ("mean.npy", lambda path: path.unlink(), "as `meta`"),
        ("mean.npy", lambda path: np.save(path, np.ones(251)), r"\(251,\), but finest.tar has 263"),
        ("std.npy", lambda path: np.save(path, np.zeros(263)), "above 0"),
        ("our_vab_data.npy", lambda path: path.unlink(), "as `glove`"),
        ("our_vab_data.npy", lambda path: np.save(path, np.ones((14, 5))), "vectors of 6, but `glove` has 5"),
        ("our_vab_idx.pkl", lambda path: path.write_bytes(pickle.dumps({"unk": 99})), "to its row"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, name, damage, message):
    path, *_ = write_evaluator(tmp_path)
    damage(next(tmp_path.rglob(name)))

    with pytest.raises(InputError, match=message):
        import_evaluator(path)
