import json
import shutil
import sys
import warnings
from unittest.mock import Mock

import gymnasium
import minari
import numpy as np
import pytest
from datasets import Dataset, DatasetDict, load_from_disk
from minari.data_collector import EpisodeBuffer
from minari.storage import get_dataset_path

from hf_rlft.errors import InputError
from hf_rlft.online_dt.rewards.episodes import environment_of, episodes_of
from hf_rlft.online_dt.stages import SYSTEM
from hf_rlft.runs.data import fingerprint, open_data, prepare
from tests.online_dt import toys

STEPS = np.arange(9)
ROW = {"observations": [[0, 1], [2, 3]], "actions": [[0, 5], [1, 6]], "rewards": [1, 2], "env_id": "Counting-v0"}


def read(source, skip_invalid=False, **settings):
    return open_data(SYSTEM, str(source), skip_invalid, {"held_out_episodes": 2, **settings})


def episodes(source, **settings):
    return episodes_of(read(source, **settings).splits["train"])


def rewards(source, **settings):
    return [episode.rewards.tolist() for episode in episodes(source, **settings)]


def spoiled(shape, value):
    array = np.ones(shape)
    array[4] = value
    return array


@pytest.fixture
def minari_set(tmp_path, monkeypatch):
    """Writes one episode of Matching with Minari itself, and returns its folder."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def write(name="toys/matching/few-v0", env=None, **settings):
        observations = {"cue": np.array([3, 1, 2]), "noise": np.float32([[[0.5], [0.25]]] * 3)}
        flags = {"terminations": [False, True], "truncations": [False, False]}
        buffer = EpisodeBuffer(seed=10**9, observations=observations, actions=np.array([3, 2]), rewards=[1, 0], **flags)
        with warnings.catch_warnings(action="ignore"):
            env = env or gymnasium.make("Matching-v0", max_episode_steps=7)
            minari.create_dataset_from_buffers(name, [buffer], env, **settings)
        return tmp_path / name

    return write


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name of a user's module, which registers an environment and has two policies."""
    (tmp_path / "own_code.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Own-v0', 'tests.online_dt.toys:Counting', max_episode_steps=4)\n"
        "def name_cue(observation): return observation['cue']\n"
        "def name_four(observation): return 4\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield "own_code"
    sys.modules.pop("own_code", None), gymnasium.registry.pop("Own-v0", None)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [[0, 1, 2], [3, 4], [5, 6, 7, 8]]),
        # At the environment's limit of 4.
        ({"timeouts": None}, [[0, 1, 2], [3, 4, 5, 6], [7, 8]]),
        ({"timeouts": STEPS == 8}, [[0, 1, 2], [3, 4, 5, 6, 7, 8]]),
        ({"rewards": STEPS[:, None], "terminals": 1.0 * (STEPS == 0)[:, None]}, [[0], [1, 2, 3, 4], [5, 6, 7, 8]]),
        ({"infos/qpos": np.ones((9, 5)), "metadata/algorithm": "SAC"}, [[0, 1, 2], [3, 4], [5, 6, 7, 8]]),
        # A reset with no flag.
        ({"next_observations": (STEPS + 1 + (STEPS == 6))[:, None] * [1, -1]}, [[0, 1, 2], [3, 4], [5, 6], [7, 8]]),
    ],
)
def test_a_d4rl_file_is_split_into_episodes_and_none_is_dropped(tmp_path, changes, expected):
    toys.write_d4rl(tmp_path / "data.hdf5", **changes)

    assert rewards(tmp_path) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.ones((9, 3))}, r"rows 0 to 2: `observations` has shape \(3,\).*has \(2,\).*Counting-v0"),
        ({"actions": np.ones(9)}, r"`actions` has shape \(\)"),
        ({"observations": spoiled((9, 2), np.nan)}, "rows 3 to 4: `observations` is NaN or infinite at step 1"),
        ({"actions": spoiled((9, 2), np.nan)}, "`actions` is NaN"),
        ({"rewards": spoiled(9, np.inf)}, "`rewards` is NaN or infinite"),
        ({"terminals": spoiled(9, np.nan)}, "`terminals` must be true or false"),
        ({"actions": spoiled((9, 2), 3)}, "step 1 is .*clip_actions"),
        ({"rewards": np.ones(8)}, "`rewards` has 8 rows"),
        ({"terminals": None}, "`terminals`"),
        ({"rows": 0}, "no episode"),
        ({"env_id": None}, "does not name its environment.*--prepare.env_id"),
        ({"env_id": "Countin-v0"}, "Did you mean 'Counting-v0'"),
        ({"env_id": "CliffWalking-v1"}, "no time limit"),
    ],
)
def test_a_bad_d4rl_file_is_refused_with_the_place_and_the_fix(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read(toys.write_d4rl(tmp_path / "data.hdf5", **changes))


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.hdf5", "as HDF5"), ("a.parquet", "cannot be read"), ("a.jsonl", "not JSON"), ("a.pkl", "pickle")],
)
def test_a_file_of_another_kind_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("<html>Not found</html>")

    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_whatever_is_left_out_is_listed(tmp_path):
    path = toys.write_d4rl(tmp_path / "data.h5", observations=spoiled((9, 2), np.nan))

    data = read(path, skip_invalid=True, end_at_success=True, min_episode_length=2)

    assert [(episode.rewards.tolist(), episode.terminated) for episode in episodes_of(data.splits["train"])] == [
        ([0, 1], True)
    ]
    assert "rows 3 to 4" in data.left_out[0]
    assert [line.split()[:2] for line in data.left_out[1:]] == [["4", "steps"], ["1", "episodes"]]


def test_flags_name_the_environment_and_clip_the_actions(tmp_path):
    path = toys.write_d4rl(tmp_path / "data.hdf5", env_id=None, actions=spoiled((9, 2), 3))

    train = read(path, env_id="Counting-v0", clip_actions=True, reference_scores=[10, 20]).splits["train"]

    assert episodes_of(train)[1].actions.tolist() == [[1, 1], [2, 3]]
    assert environment_of(train).normalize(15) == 50


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_a_minari_dataset_is_read_by_id_or_by_folder(minari_set, data_format):
    folder = minari_set(data_format=data_format)

    by_id, *by_folder = (read(source).splits for source in ("toys/matching/few-v0", folder, folder / "data"))

    (episode,) = episodes_of(by_id["train"])
    assert episode.states.tolist() == [[0, 0, 1, 0.5, 0.25], [1, 0, 0, 0.5, 0.25]]
    assert episode.actions.tolist() == [[3], [2]] and episode.terminated
    assert environment_of(by_id["train"]).max_episode_steps == 7
    # The first seed was used for recording.
    assert list(by_id["validation"]["seed"]) == [10**9 + 1, 10**9 + 2]
    assert {fingerprint(splits) for splits in by_folder} == {fingerprint(by_id)}


def test_a_minari_id_that_is_not_here_is_downloaded_unless_offline(minari_set, monkeypatch):
    monkeypatch.setattr(minari, "download_dataset", minari_set)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        read("toys/matching/far-v0")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    assert rewards("toys/matching/far-v0") == [[1, 0]]


@pytest.fixture
def remote(minari_set, tmp_path, monkeypatch):
    """Stands in for the server under Minari's episode `download_dataset`. Each of `mishaps` cuts one download short."""
    served = minari_set("toys/matching/far-v0").rename(tmp_path / ".served")
    metadata = json.loads((served / "data/metadata.json").read_text())

    def download(dataset_id, root):
        shutil.copytree(served, root / dataset_id)
        if server.mishaps:
            (root / dataset_id / "data/main_data.hdf5").write_bytes(b"half")
            raise server.mishaps.pop()

    server = Mock(mishaps=[], download_dataset=Mock(side_effect=download))
    server.list_datasets.return_value, server.get_dataset_metadata.return_value = [metadata["dataset_id"]], metadata
    monkeypatch.setattr("minari.storage.hosting.get_cloud_storage", lambda **_: server)
    monkeypatch.setattr("minari.namespace.download_namespace_metadata", Mock())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return server


@pytest.mark.parametrize("mishap", [ConnectionError, KeyboardInterrupt, "killed"])
def test_an_interrupted_minari_download_starts_again(remote, tmp_path, monkeypatch, mishap):
    remote.mishaps.append(KeyboardInterrupt if mishap == "killed" else mishap)
    with monkeypatch.context() as patch, pytest.raises((InputError, KeyboardInterrupt)):
        if mishap == "killed":
            patch.setattr(shutil, "rmtree", Mock())
        read("toys/matching/far-v0")

    assert get_dataset_path() == tmp_path and not minari.list_local_datasets()
    assert rewards("toys/matching/far-v0") == rewards("toys/matching/far-v0") == [[1, 0]]
    assert remote.download_dataset.call_count == 2 and not list(tmp_path.glob(".*/**/far-v0"))


def test_a_minari_download_fills_a_folder_without_data_and_keeps_what_is_there(remote, tmp_path):
    (notes := tmp_path / "toys/matching/far-v0/README.md").parent.mkdir()
    notes.write_text("mine")
    (tmp_path / ".served/README.md").write_text("theirs")

    assert rewards("toys/matching/far-v0") == [[1, 0]] and notes.read_text() == "mine"


@pytest.mark.parametrize("lost", ["main_data.hdf5", "metadata.json"])
def test_a_damaged_local_minari_dataset_is_kept_and_the_way_out_is_named(remote, minari_set, lost):
    folder = minari_set("toys/matching/far-v0") / "data"
    (folder / lost).unlink()

    with pytest.raises(InputError, match=r"move .*far-v0.data away"):
        read("toys/matching/far-v0")
    assert len(list(folder.iterdir())) == 1 and not remote.download_dataset.called


def test_a_minari_dataset_imports_neither_entry_points_nor_wrappers(minari_set, module):
    folder = minari_set(env=gymnasium.wrappers.ClipReward(gymnasium.make("Matching-v0"), 0, 1))
    path = folder / "data" / "metadata.json"
    path.write_text(path.read_text().replace("tests.online_dt.toys", module))

    with pytest.raises(InputError, match=r"wrappers \(ClipReward\)"):
        read(folder)
    assert rewards(folder, env_id="Matching-v0") == [[1, 0]]
    path.write_text(path.read_text().replace('"action_space"', '"other"'))
    with pytest.raises(InputError, match="spaces"):
        read(folder, env_id="Matching-v0")
    assert module not in sys.modules


def test_a_module_is_imported_only_once_its_user_trusts_it(tmp_path, module, monkeypatch):
    path = toys.write_d4rl(tmp_path / "data.hdf5", env_id=f"{module}:Own-v0")
    for source, settings in [(path, {}), ("Matching-v0", {"policy": f"{module}:name_cue"})]:
        with pytest.raises(InputError, match=f"HF_RLFT_TRUSTED_MODULES={module}"):
            read(source, **settings)
    assert module not in sys.modules

    monkeypatch.setenv("HF_RLFT_TRUSTED_MODULES", f"other,{module}")
    assert environment_of(read(path).splits["train"]).id == f"{module}:Own-v0"
    assert rewards("Matching-v0", policy=f"{module}:name_cue", episodes=2) == [[1] * 4] * 2
    with pytest.raises(InputError, match=r"name_four.*whole numbers"):
        read("Matching-v0", policy=f"{module}:name_four")


def test_a_table_is_read_in_each_of_its_forms(tmp_path):
    table = Dataset.from_list([ROW | {"dones": [False, True]}] * 2)
    table.to_parquet(tmp_path / "a.parquet"), table.to_json(tmp_path / "a.jsonl"), table.save_to_disk(tmp_path / "one")
    DatasetDict(train=table, test=table).save_to_disk(tmp_path / "two")

    for name in ("a.parquet", "a.jsonl", "one", "two"):
        first, _ = episodes(tmp_path / name)
        assert [first.states.tolist(), first.actions.tolist(), first.rewards.tolist()] == list(ROW.values())[:3]
        assert first.terminated
    assert "'test' split" in read(tmp_path / "two").left_out[0]
    with pytest.raises(InputError, match=r"several datasets: a\.jsonl, a\.parquet"):
        read(tmp_path)


@pytest.mark.parametrize("observations", [{"cue": [2], "noise": [[0, 1]]}, [{"cue": 2, "noise": [[0], [1]]}]])
def test_dict_observations_may_be_by_key_or_by_step(tmp_path, observations):
    (path := tmp_path / "a.jsonl").write_text(
        json.dumps({"observations": observations, "actions": [1], "rewards": [0]})
    )

    assert episodes(path, env_id="Matching-v0")[0].states.tolist() == [[0, 1, 0, 0, 1]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, None]}, "line 2: `rewards` is NaN"),
        ({"rewards": []}, "one or more steps"),
        ({"rewards": [1]}, "2 observations, 2 actions and 1 rewards"),
        ({"rewards": 1}, "each row is a whole episode"),
        ({"observations": [[0, 1], [2]]}, "`observations` must be numbers"),
        ({"env_id": "Dial-v0"}, "Keep to one"),
    ],
)
def test_a_bad_row_is_named(tmp_path, changes, message):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(ROW)}\n{json.dumps(ROW | changes)}\n")

    with pytest.raises(InputError, match=message):
        read(path)


def test_prepare_records_episodes_that_can_be_played_again(tmp_path):
    prepare(SYSTEM, "Matching-v0", tmp_path / "prepared", False, False, {"episodes": 20, "held_out_episodes": 3})

    splits = load_from_disk(tmp_path / "prepared")
    recorded, env = episodes_of(splits["train"]), gymnasium.make("Matching-v0")
    assert splits.num_rows == {"train": 20, "validation": 3, "test": 3}
    assert len({seed for split in splits.values() for seed in split["seed"]}) == 26
    assert set(np.concatenate([episode.actions for episode in recorded]).ravel()) == {1, 2, 3}
    env.reset(seed=recorded[-1].seed)
    assert [env.step(int(action))[1] for (action,) in recorded[-1].actions] == recorded[-1].rewards.tolist()


def test_a_model_records_only_where_it_can_act(tmp_path):
    toys.model().save_pretrained(tmp_path)

    assert rewards("Counting-v0", policy=str(tmp_path), episodes=2) == [[1, 2], [1, 2, 3]]
    with pytest.raises(InputError, match="cannot act in Dial-v0"):
        read("Dial-v0", policy=str(tmp_path))


def test_the_real_hopper_data_has_its_known_returns(real_data):
    train = read(real_data("online_dt")).splits["train"]

    returns = [episode.total_reward for episode in episodes_of(train)]
    assert (len(returns), round(np.mean(returns), 1), round(min(returns), 1)) == (425, 1270.6, 1050.9)


def test_skip_invalid_goes_on_past_rows_that_are_broken_or_lack_a_column(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f"{{broken\n{json.dumps(ROW)}\n{{}}\n{json.dumps(ROW)}\n")

    data = read(path, skip_invalid=True)

    assert len(data.splits["train"]) == 2 and ["line 1" in data.left_out[0], "line 3" in data.left_out[1]] == [True] * 2
