"""The page of `hf-rlft app`: variations of a sentence in 3D, and a caption or a continuation for a clip."""

import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hf_rlft.data.textfiles import looks_like_file
from hf_rlft.errors import InputError
from hf_rlft.motion.data.clip_file import read_clip
from hf_rlft.motion.data.gltf import VERTICES, read_glb_rig
from hf_rlft.motion.data.output import Motion
from hf_rlft.motion.data.reading import MotionDataConfig
from hf_rlft.motion.data.skeleton import skeleton_of
from hf_rlft.motion.modeling.folder import adapter_folder
from hf_rlft.motion.modeling.language import M2T
from hf_rlft.motion.pipeline.text_to_motion import TextToMotion, is_clip
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.serving import LOCALHOST, MOST_UPLOAD_BYTES, file_url, require_gradio, serving, wait_until_stopped

_MOST_CHARACTERS = 300
_MOST_VARIATIONS = 4
_SECONDS = (1, 20)
_MOST_CLIP_SECONDS = 30
_MOST_WAITING = 20
_RATES = (20, 24, 25, 30, 50, 60)
_FORMATS = {
    ".glb": "animated figure",
    ".bvh": "skeleton",
    ".npz": "SMPL poses",
    ".npy": "joint positions",
    ".gif": "picture",
    ".mp4": "video",
}
_CANNOT_CAPTION = "This model has not learned to caption. The recipe motion/small_captioning trains that."
_TILE = 0.5
_CSS = """
#layout { display: grid; grid-template-columns: minmax(0, 1fr); align-items: start; }
@media (min-width: 760px) {
  #layout { grid-template: auto 1fr / 310px minmax(0, 1fr); }
  #results { grid-area: 1 / 2 / 3; }
}
#message { position: fixed; inset: 8px 8px auto; z-index: 100; width: auto; max-width: 720px; margin: auto !important; }
#message :is(input, textarea) { color: #7f1d1d; background: #fee2e2; border: 1px solid #b91c1c; resize: none; }
#message { pointer-events: none; }
#variations { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 340px), 1fr)); }
.viewer .model3D { height: auto; aspect-ratio: 4 / 3; }
.viewer canvas { position: absolute; }
.variation { gap: var(--spacing-md) !important; }
/* Not by `visible`: in Gradio 6.34, a viewer that is shown and filled by one event stays blank. */
:is(.variation, .viewer):not(:has(.model3D)) { display: none; }
/* The viewer's own button would save the floor too. */
.viewer a[download] { display: none; }
"""
# The viewer's WebGPU engine can fetch a shader compiler from a CDN. Its WebGL engine needs none.
_HEAD = "<script>delete Navigator.prototype.gpu</script>"
_SAVE_FILE = "url => { if (url) Object.assign(document.createElement('a'), {href: url, download: ''}).click(); }"


def launch_app(model: str | Path, host: str = LOCALHOST, port: int | None = None, revision: str | None = None) -> None:
    """Serve a Gradio page on which to try a motion model, until the process is interrupted.

    A sentence may have 300 characters, and is never opened as a file. A clip may have 16 MB and last 30 seconds. The
    model serves one request at a time, and up to 20 requests wait.

    Uploads and results are kept in a new temporary folder, and no file outside that folder is served. A file is deleted
    after an hour, or sooner if the folder grows past 1 GB. The folder is deleted when the app stops.

    Once the model is on disk, the app needs no network. The browser asks no other site for fonts or scripts, and
    Gradio's analytics are off.

    Args:
        model: A run folder, a model folder or a Hub id.
        host: The address to listen on. By default, only this machine can connect.
        port: The port to listen on. By default, it is the first free one from 7860.
        revision: A branch, a tag or a commit of a Hub model.
    """
    with running_app(model, host, port, revision) as url:
        print(f"Open {url} in a browser. Press Ctrl-C to stop.", file=sys.stderr, flush=True)
        wait_until_stopped()


@contextmanager
def running_app(
    model: str | Path, host: str = LOCALHOST, port: int | None = None, revision: str | None = None
) -> Iterator[str]:
    """Serve the page in the background, and give its address."""
    require_gradio()
    if (saved := find_model(model, revision)).system != "motion":
        raise InputError(
            f"{model} is a {saved.system} model, but the app shows only motion models. Use `hf-rlft generate`."
        )
    with serving(lambda folder: _page(_Actions(saved.folder, folder)), host, port, _CSS, _HEAD) as url:
        yield url


class _Actions:
    """What the page's buttons do. Any value can arrive here, whatever the page's controls allow."""

    def __init__(self, model: Path, folder: Path) -> None:
        self.animate, self.folder = TextToMotion(model), folder
        self.can_caption = adapter_folder(model, M2T).exists()
        self.num_features = self.animate.model.vqvae.config.num_features

    def generate(self, text: Any, duration: Any, count: Any, seed: int, clip: Motion | None = None) -> list[Motion]:
        return self.animate(
            _sentence(text),
            duration=_number("The duration", duration, *_SECONDS),
            num_return_sequences=int(_number("The number of variations", count, 1, _MOST_VARIATIONS)),
            seed=seed,
            start=clip,
        )

    def read(self, path: Path) -> Motion:
        if not path.is_file():
            raise InputError(f"{path.name} is no longer on the server. Drop it in again.")
        features = read_clip(path, self.num_features, MotionDataConfig(), keep_body=True)
        if (seconds := len(features) / skeleton_of(features).fps) > _MOST_CLIP_SECONDS:
            raise InputError(f"{path.name} lasts {seconds:.1f} seconds. Cut it to {_MOST_CLIP_SECONDS} or fewer.")
        return Motion("", [], features)

    def caption(self, clip: Motion | None) -> str:
        if not self.can_caption:
            raise InputError(_CANNOT_CAPTION)
        return self.animate.caption([_given(clip)])[0]

    def save(self, motion: Motion, number: int, suffix: str, fps: float | None = None) -> Path:
        words = re.findall(r"[a-z0-9]+", motion.caption.lower())
        path = Path(tempfile.mkdtemp(dir=self.folder)) / f"{'-'.join(words)[:60] or 'motion'}-{number}{suffix}"
        motion.save(path, fps=fps)
        return path

    def preview(self, motion: Motion) -> str:
        _add_floor(path := self.save(motion, 0, ".glb"), motion.joints)
        return str(path)

    def without_paths(self, error: InputError) -> str:
        """A visitor is told the name of their file, and not where the server keeps it or the model."""
        message = re.sub(rf"{re.escape(str(self.folder))}[/\\]\w+[/\\]", "", str(error))
        model = self.animate.folder.absolute()
        return re.sub(rf"{re.escape(str(model))}|^{re.escape(str(self.animate.folder))}(?=[ :/])", "The model", message)


def _page(actions: _Actions) -> Any:
    import gradio as gr

    viewer = partial(gr.Model3D, interactive=False, camera_position=(60, 72, None), elem_classes="viewer")
    formats = [(f"{suffix} ({kind})", suffix) for suffix, kind in _FORMATS.items() if _can_write(suffix)]
    with gr.Blocks(title="Text to motion", analytics_enabled=False) as page:
        motions, clip, link = gr.State([]), gr.State(None), gr.Textbox(label="Link", visible=False)
        gr.Markdown("# Text to motion\nDescribe a motion. Drag a figure to turn it around, and scroll to zoom.")
        # A text box, since it shows a file's name or a sentence as text and never as markup.
        message = gr.Textbox(
            label="Problem", interactive=False, visible=False, container=False, lines=2, elem_id="message"
        )
        with gr.Row(elem_id="layout"):
            with gr.Column(min_width=0):
                text = gr.Textbox(label="Sentence", placeholder="a person walks forward", max_length=_MOST_CHARACTERS)
                duration = gr.Slider(*_SECONDS, value=3, step=0.1, label="Duration in seconds")
                count = gr.Slider(1, _MOST_VARIATIONS, value=_MOST_VARIATIONS, step=1, label="Variations")
                seed = gr.Textbox(label="Seed", placeholder="random", max_length=9)
                generate = gr.Button("Generate", variant="primary")
            with gr.Column(min_width=0, elem_id="results"):
                summary = gr.Markdown("The variations will appear here.", min_height=40, elem_id="summary")
                viewers, downloads = [], []
                with gr.Row(elem_id="variations"):
                    for number in range(1, _MOST_VARIATIONS + 1):
                        with gr.Column(min_width=0, elem_classes="variation"):
                            viewers.append(viewer(label=f"Variation {number}"))
                            downloads.append(gr.Button(f"Download variation {number}", size="md"))
                with gr.Row():
                    suffix = gr.Dropdown(formats, label="Download as", filterable=False, min_width=230)
                    fps = gr.Dropdown(_RATES, value=30, label="Frames a second", filterable=False)
            with gr.Column(min_width=0):
                gr.Markdown(
                    f"### Start from a clip\nDrop in a `.bvh` or `.npy` file of up to {_MOST_CLIP_SECONDS} seconds and "
                    f"{MOST_UPLOAD_BYTES >> 20} MB. Continuing it adds the sentence above, for the duration above."
                )
                upload = gr.File(label="Clip", file_types=[".bvh", ".npy"], height=150)
                clip_viewer = viewer(label="Your clip")
                with gr.Row():
                    extend = gr.Button("Continue it", min_width=120)
                    describe = gr.Button("Caption it", min_width=120, interactive=actions.can_caption)
                caption = gr.Textbox(label="Caption", interactive=False, visible=False)
                gr.Markdown(_CANNOT_CAPTION, visible=not actions.can_caption)

        def on(name: str, triggers: list[Any], action: Callable[..., dict], inputs: list, outputs: list) -> Any:
            def reporting(*values: Any) -> dict:
                try:
                    return action(*values) | {message: gr.Textbox("", visible=False)}
                except InputError as error:
                    return {message: gr.Textbox(actions.without_paths(error), visible=True), link: ""}

            return gr.on(
                triggers,
                reporting,
                inputs,
                [*outputs, message, link],
                api_name=name,
                # Gradio's own checks end in a traceback, as for a number that was left empty.
                preprocess=False,
                # One queue for all, since the model serves one call at a time.
                concurrency_id="model",
                show_progress_on=summary,
            )

        def show(sentence: Any, seconds: Any, number: Any, typed_seed: Any, start: Motion | None = None) -> dict:
            used_seed = _seed(typed_seed)
            made = actions.generate(sentence, seconds, number, used_seed, start)
            lasting = len(made[0].features) / skeleton_of(made[0].features).fps
            return {
                motions: made,
                summary: f"Each variation lasts {lasting:.3g} seconds. The seed was {used_seed}.",
                **dict.fromkeys(viewers),
                **dict(zip(viewers, map(actions.preview, made), strict=False)),
            }

        def show_continued(start: Motion | None, sentence: Any, seconds: Any, number: Any, typed_seed: Any) -> dict:
            return show(sentence, seconds, number, typed_seed, _given(start))

        def forget() -> dict:
            return {clip: None, clip_viewer: None, caption: gr.Textbox("", visible=False)}

        def read(file: dict | None) -> dict:
            motion = actions.read(Path(_given(file)["path"]))
            return {clip: motion, clip_viewer: actions.preview(motion)}

        def show_caption(motion: Motion | None) -> dict:
            return {caption: gr.Textbox(actions.caption(motion), visible=True)}

        def download(number: int, made: list[Motion], kind: Any, rate: Any) -> dict:
            if number > len(made):
                raise InputError("The server no longer has this variation. Generate it again.")
            if kind not in list(_FORMATS) or rate not in _RATES:
                raise InputError("Choose a format and a frame rate from the lists.")
            return {link: file_url(actions.save(made[number - 1], number, kind, rate))}

        request, results = [text, duration, count, seed], [motions, summary, *viewers]
        on("generate", [generate.click, text.submit], show, request, results)
        on("continue", [extend.click], show_continued, [clip, *request], results)
        on("read", [upload.upload], read, [upload], [clip, clip_viewer])
        on("forget", [upload.clear], forget, [], [clip, clip_viewer, caption])
        on("caption", [describe.click], show_caption, [clip], [caption])
        for number, button in enumerate(downloads, 1):
            saving = on(f"download_{number}", [button.click], partial(download, number), [motions, suffix, fps], [])
            saving.success(None, link, js=_SAVE_FILE)
    return page.queue(max_size=_MOST_WAITING, api_open=False)


def _sentence(text: Any) -> str:
    if not isinstance(text, str) or not (sentence := " ".join(text.split())):
        raise InputError("The sentence is empty. Describe a motion, such as 'a person walks forward'.")
    if len(sentence) > _MOST_CHARACTERS:
        raise InputError(f"The sentence has {len(sentence)} characters. Shorten it to {_MOST_CHARACTERS}.")
    # The pipeline would open a text that ends as a clip's name does.
    if is_clip(sentence) or looks_like_file(sentence):
        raise InputError(
            "The sentence looks like the name of a file. Describe a motion, or drop the file in as a clip."
        )
    return sentence


def _number(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise InputError(f"{name} must be a number from {least} to {most}.")
    return float(value)


def _seed(typed: Any) -> int:
    if not (digits := str(typed or "").strip()):
        return secrets.randbelow(10**6)
    if not re.fullmatch(r"[0-9]{1,9}", digits):
        raise InputError("The seed must be a whole number of up to nine digits. Leave it empty for a random seed.")
    return int(digits)


def _given(clip: Any) -> Any:
    if clip is None:
        raise InputError("There is no clip. Drop in a .bvh or .npy file first.")
    return clip


def _can_write(suffix: str) -> bool:
    return suffix != ".mp4" or find_spec("imageio_ffmpeg") is not None


def _add_floor(path: Path, joints: np.ndarray) -> None:
    """Lay tiles under a figure's way, since without them a walk looks like treading on the spot."""
    way = np.round(joints[:, 0, [0, 2]] / _TILE)
    corners = np.array([[0, 0], [0, 1], [1, 1], [0, 0], [1, 1], [1, 0]])
    nearby = np.stack(np.meshgrid(range(-2, 2), range(-2, 2)), axis=-1).reshape(-1, 2)
    tiles = np.unique((way[:, None] + nearby).reshape(-1, 2), axis=0)
    glb, primitives = read_glb_rig(path).glb, []
    for parity, grey in enumerate((0.2, 0.35)):
        points = (tiles[tiles.sum(axis=1) % 2 == parity, None] + corners).reshape(-1, 2) * _TILE
        surface = {"baseColorFactor": [grey, grey, grey, 1], "metallicFactor": 0}
        attributes = {"POSITION": glb.add_array(np.insert(points, 1, 0, axis=1), VERTICES)}
        primitives.append(
            {"attributes": attributes, "material": glb.add("materials", {"pbrMetallicRoughness": surface})}
        )
    floor = glb.add("nodes", {"name": "Floor", "mesh": glb.add("meshes", {"primitives": primitives})})
    glb.document["scenes"][0]["nodes"].append(floor)
    path.write_bytes(glb.to_bytes())
