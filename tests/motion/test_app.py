"""The page of `hf-rlft app`: in a real browser, and through the requests that the page makes."""

import io
import json
import os
import re
import runpy
import secrets
import signal
import socket
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import hf_rlft
from hf_rlft.cli import main
from hf_rlft.models.saving import write_manifest
from hf_rlft.motion import Motion, MotionLM
from hf_rlft.motion.modeling.language import M2T, PLACEHOLDERS, Layout
from hf_rlft.motion.pipeline import app
from hf_rlft.runs import serving
from tests.browser import find_browser
from tests.launching import ROOT
from tests.motion.glb import Player
from tests.motion.test_api import TRAIN, new_model

WALK = np.array(TRAIN[0]["features"], dtype=np.float32)[:40]
PATIENCE = 120
# No name resolves, so a request for another site is logged and goes nowhere.
FLAGS = ["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# With no GPU, drawing as often as it can would take the browser's whole time.
FEW_FRAMES = """
window.requestAnimationFrame = draw => setTimeout(() => draw(performance.now()), 150);
window.cancelAnimationFrame = timer => clearTimeout(timer);
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    home = tmp_path_factory.mktemp("models")
    new_model("sft").save_pretrained(home / "plain")
    layout, model = Layout(M2T, max_caption_length=4), MotionLM.from_pretrained(home / "plain")
    replace(model, layout=layout, prompt_template=PLACEHOLDERS[M2T]).save_pretrained(home / "captioning")
    return home


@pytest.fixture(scope="module")
def url(models):
    with app.running_app(models / "captioning") as address:
        yield address


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


class Visitor:
    """Sends what the page would send, but with any values."""

    client = httpx.Client(timeout=PATIENCE, trust_env=False)

    def __init__(self, url):
        self.url, self.session = url, secrets.token_hex(5)
        config = self.client.get(f"{url}config").json()
        self.events = {event["api_name"]: event for event in config["dependencies"]}
        self.labels = {part["id"]: part["props"].get("label") for part in config["components"]}

    def join(self, name, *values):
        event = {"data": values, "fn_index": self.events[name]["id"], "session_hash": self.session}
        return self.client.post(f"{self.url}gradio_api/queue/join", json=event)

    def send(self, name, *values):
        """Return the new values by their labels."""
        self.join(name, *values).raise_for_status()
        with self.client.stream("GET", f"{self.url}gradio_api/queue/data?session_hash={self.session}") as stream:
            news = (json.loads(line[5:]) for line in stream.iter_lines() if line)
            output = next(item for item in news if item["msg"] == "process_completed")["output"]
        values = [value.get("value", value) if isinstance(value, dict) else value for value in output["data"]]
        return dict(zip(map(self.labels.get, self.events[name]["outputs"]), values, strict=True))

    def drop(self, name, content):
        [path] = self.client.post(f"{self.url}gradio_api/upload", files={"files": (name, content)}).json()
        return self.send("read", {"path": path, "meta": {"_type": "gradio.FileData"}})

    def download(self, suffix, fps=20):
        return self.client.get(self.url + self.send("download_1", None, suffix, fps)["Link"]).raise_for_status().content


def watch(page, box):
    """Yield masks of the pixels of the blue left limbs, the orange right ones, and the grey floor and torso."""
    for _ in range(PATIENCE):
        shot = Image.open(io.BytesIO(page.screenshot(clip=box))).convert("RGB")
        red, _, blue = np.asarray(shot, dtype=int).transpose(2, 0, 1)
        yield SimpleNamespace(left=blue - red > 80, right=red - blue > 80, floor=(abs(red - blue) < 20) & (red < 220))
        page.wait_for_timeout(200)


def has_moved(before, after):
    """Whether the limbs of both sides are in new places, and not because the camera is."""
    is_drawn = min(view.sum() for view in (before.left, before.right, after.left, after.right)) > 30
    is_steady = (before.floor & after.floor).sum() > 0.85 * before.floor.sum()
    return is_drawn and is_steady and min((after.left & ~before.left).sum(), (after.right & ~before.right).sum()) > 20


def test_in_a_browser_a_figure_plays_and_turns_and_nothing_is_asked_of_another_site(url, models, tmp_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser(), args=FLAGS)
        page = browser.new_page(viewport={"width": 340, "height": 1000})
        page.set_default_timeout(1000 * PATIENCE)
        expect.set_options(timeout=1000 * PATIENCE)
        asked, problems = [], []
        page.context.on("request", lambda request: asked.append(request.url))
        page.on("response", lambda response: response.status != 403 or problems.append(response.url))
        page.on("pageerror", problems.append)
        page.add_init_script(FEW_FRAMES)
        page.goto(url)

        page.locator("input[type=file]").set_input_files({"name": "a.bvh", "mimeType": "", "buffer": b"<b>no</b>"})
        expect(page.locator("#message textarea")).to_have_value(re.compile("^a.bvh"))

        page.get_by_label("Sentence").fill("A person jumps!")
        page.get_by_label("number input for Duration").fill("1.5")
        page.get_by_label("number input for Variations").fill("1")
        page.get_by_label("Seed").fill("7")
        page.get_by_label("Sentence").press("Enter")
        (canvas := page.locator("canvas")).wait_for()
        expect(page.locator("#message")).to_be_hidden()
        views = pairwise(watch(page, box := canvas.bounding_box()))
        playing = next(after for before, after in views if has_moved(before, after))
        # A drag upwards looks from below, where the floor is not drawn.
        page.mouse.move(170, box["y"] + 150)
        page.mouse.down()
        page.mouse.move(170, box["y"] - 150)
        page.mouse.up()
        assert any(view.floor.sum() < playing.floor.sum() / 2 for view in watch(page, box))
        with page.expect_download() as download:
            page.get_by_role("button", name="Download variation").dispatch_event("click")
        download.value.save_as(tmp_path / download.value.suggested_filename)
        overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")

    hf_rlft.load(models / "captioning")("A person jumps!", duration=1.5, seed=7).save(tmp_path / "own.glb", fps=30)
    assert (tmp_path / "a-person-jumps-1.glb").read_bytes() == (tmp_path / "own.glb").read_bytes()
    assert [address for address in asked if not address.startswith((url, f"blob:{url}", "data:"))] == []
    assert any(address.endswith(".glb") for address in asked) and not problems and overflow <= 0


def test_variations_differ_and_each_stands_on_a_floor_that_its_download_lacks(url, tmp_path):
    visitor = Visitor(url)

    shown = visitor.send("generate", "a person walks", 2, 3, "0")
    (tmp_path / "saved.glb").write_bytes(visitor.download(".glb"))

    previews = [Path(shown[f"Variation {number}"]["path"]) for number in (1, 2, 3)]
    assert len({path.read_bytes() for path in previews}) == 3 and shown["Variation 4"] is None
    preview, saved = Player(previews[0]), Player(tmp_path / "saved.glb")
    assert [node["name"] for node in preview.nodes] == [*(node["name"] for node in saved.nodes), "Floor"]
    assert len(saved.times) == 40 and visitor.download(".bvh").startswith(b"HIERARCHY")


def test_a_clip_is_captioned_and_continued_for_its_own_visitor_only(url, models):
    visitor, other = Visitor(url), Visitor(url)

    assert Player(Path(visitor.drop("walk.npy", npy(WALK))["Your clip"]["path"])).times.shape == (40,)
    visitor.send("continue", None, "a person jumps", 1, 1, "")

    joints = np.load(io.BytesIO(visitor.download(".npy")))
    assert len(joints) == 60
    np.testing.assert_allclose(joints[:40], Motion("", [], WALK).joints, atol=1e-4)
    assert [visitor.send("caption", None)["Caption"]] == hf_rlft.load(models / "captioning").caption([WALK])
    assert "There is no clip" in other.send("caption", None)["Problem"]
    assert "Generate it again" in other.send("download_1", None, ".glb", 30)["Problem"]


def test_bad_input_is_a_message_that_names_no_folder_of_the_server(url, tmp_path):
    visitor = Visitor(url)
    np.save(path := tmp_path / "private.npy", WALK)
    requests = [
        ((" ", 3, 1, ""), "The sentence is empty"),
        ((str(path), 3, 1, ""), "The sentence looks like the name of a file"),
        ((f"\n{path}", 3, 1, ""), "The sentence looks like the name of a file"),
        (("a" * 301, 3, 1, ""), "The sentence has 301 characters"),
        (("a jump", 3, 5, ""), "The number of variations must be a number from 1 to 4"),
        (("a jump", 3, 1, "-1"), "The seed must be"),
        (("a jump", None, 1, ""), "The duration must be a number from 1 to 20"),
    ]
    clips = [
        (npy(np.array([{}])), "a.npy: not a NumPy array"),
        (npy(WALK[:2]), "a.npy: is shorter than"),
        (npy(np.tile(WALK, (16, 1))), "a.npy lasts 32.0 seconds"),
    ]

    for values, message in requests:
        assert visitor.send("generate", *values)["Problem"].startswith(message)
    for content, message in clips:
        assert visitor.drop("a.npy", content)["Problem"].startswith(message)


def test_the_server_gives_and_takes_only_its_own_files_and_bounds_what_it_takes(url, models):
    visitor = Visitor(url)
    ours = Path(visitor.send("generate", "a jump", 1, 1, "")["Variation 1"]["path"])
    manifest, get, post = models / "plain" / "hf_rlft.json", visitor.client.get, visitor.client.post
    halves = [("files", (name, bytes(serving.MOST_UPLOAD_BYTES * 2 // 3))) for name in ("a.npy", "b.npy")]

    answers = [
        *(get(f"{url}gradio_api/file={path}") for path in (manifest, f"{url}config")),
        *(visitor.join("read", {"path": str(path), "meta": {"_type": "gradio.FileData"}}) for path in (manifest, url)),
        visitor.join("generate", "a" * 70_000, 3, 1, ""),
        post(f"{url}gradio_api/upload", files=halves),
        post(f"{url}gradio_api/process_recording", files={"video": b""}),
    ]

    assert {(answer.status_code, answer.text) for answer in answers} == {(403, "The app does not take this request.")}
    assert get(f"{url}gradio_api/file={ours}").content == ours.read_bytes()


def test_the_command_serves_this_machine_only_and_cleans_up_at_sigterm(models, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "True")
    seen = {}

    def visit_and_stop(seconds):
        visitor = Visitor(address := capsys.readouterr().err.split("Open ")[1].split()[0])
        visitor.drop("walk.npy", npy(WALK))
        seen.update(visitor.client.get(f"{address}config").json(), address=address, files=list(tmp_path.rglob("*.npy")))
        seen.update(visitor.send("caption", None))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(serving, "sleep", visit_and_stop)
    main(["app", str(models / "plain")])

    assert urlsplit(seen["address"]).hostname == "127.0.0.1" and seen["analytics_enabled"] is False
    assert seen["Problem"].startswith("This model has not learned to caption.")
    assert seen["files"] and not list(tmp_path.glob("hf-rlft-app-*"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_command_names_a_model_of_another_system_a_port_in_use_and_a_missing_extra(
    models, tmp_path, monkeypatch, capsys
):
    def refusal(*words):
        with pytest.raises(SystemExit, match="2"):
            main(["app", *map(str, words)])
        return capsys.readouterr().err

    write_manifest(tmp_path, "dialog")
    assert "is a dialog model, but the app shows only motion models" in refusal(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal(models / "plain", "--port", taken.getsockname()[1])
    monkeypatch.setattr(serving, "find_spec", lambda name: None)
    assert "pip install 'hf-rlft[app]'" in refusal(models / "plain")


def test_the_example_of_a_space_listens_where_the_space_says(monkeypatch):
    calls = []
    monkeypatch.setattr(app, "launch_app", lambda model, host: calls.append((model, host)))
    monkeypatch.setenv("MODEL", "user/model")
    monkeypatch.setenv("GRADIO_SERVER_NAME", "0.0.0.0")

    runpy.run_path(str(ROOT / "examples" / "motion_app.py"))

    assert calls == [("user/model", "0.0.0.0")]


@pytest.mark.parametrize(("most_bytes", "kept"), [(10**6, ["new", "recent"]), (150_000, ["new"])])
def test_a_sweep_deletes_what_is_old_or_over_the_limit(most_bytes, kept, tmp_path):
    for name, age in {"new": 0, "recent": 60, "old": 7200}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "clip").write_bytes(bytes(100_000))
        for path in (tmp_path / name / "clip", tmp_path / name):
            os.utime(path, (time.time() - age,) * 2)

    serving.sweep(tmp_path, most_bytes=most_bytes)

    assert sorted(path.name for path in tmp_path.iterdir()) == kept
