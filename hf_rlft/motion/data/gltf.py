"""Binary glTF 2.0: the skeleton in a file, and adding meshes and an animation to one.

A file stays the JSON and the bytes that it was. A library's classes would drop what they do not know, and a user's
meshes, materials and extensions must come back untouched.
"""

import base64
import copy
import json
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.data.textfiles import require_size
from hf_rlft.errors import InputError
from hf_rlft.motion.data.bvh import MAX_BYTES, MAX_DEPTH, MAX_JOINTS, MAX_VALUE
from hf_rlft.motion.data.rig import Animation, Rig

VERTICES, INDICES = 34962, 34963
_COMPONENTS = {"uint16": 5123, "uint32": 5125, "float32": 5126}
_TYPES = {(): "SCALAR", (3,): "VEC3", (4,): "VEC4", (4, 4): "MAT4"}
_AGAIN = "Export it again as binary glTF 2.0 (.glb)."


@dataclass
class Glb:
    document: dict[str, Any]
    binary: bytearray

    def copy(self) -> "Glb":
        return copy.deepcopy(self)

    def add(self, kind: str, entry: dict[str, Any]) -> int:
        """Append to one of the document's lists, and return the entry's index."""
        self.document.setdefault(kind, []).append(entry)
        return len(self.document[kind]) - 1

    def add_array(self, array: np.ndarray, target: int | None = None) -> int:
        """Store an array, whose floats become float32, and return the index of its accessor."""
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        content = array.astype(array.dtype.newbyteorder("<")).tobytes()
        view = {"buffer": 0, "byteLength": len(content)} | ({"target": target} if target else {})
        buffers = self.document.setdefault("buffers", [])
        if buffers and "uri" in buffers[0]:
            # Only the first buffer can be the binary chunk.
            uri = f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
            view["buffer"] = self.add("buffers", {"byteLength": len(content), "uri": uri})
        else:
            self.binary += bytes(-len(self.binary) % 4)
            view["byteOffset"] = len(self.binary)
            self.binary += content
            buffers[:1] = [(buffers[0] if buffers else {}) | {"byteLength": len(self.binary)}]
        accessor = {"componentType": _COMPONENTS[array.dtype.name], "type": _TYPES[array.shape[1:]]}
        rows = array.reshape(len(array), -1)
        bounds = {"min": rows.min(axis=0).tolist(), "max": rows.max(axis=0).tolist()}
        view_index = self.add("bufferViews", view)
        return self.add("accessors", {"bufferView": view_index, "count": len(array), **accessor, **bounds})

    def add_animation(self, name: str, animation: Animation, nodes: Mapping[int, int], moved: Collection[int]) -> None:
        """Put an animation before any others, since viewers play the first.

        Args:
            nodes: The node of each joint that turns.
            moved: The joints whose place is animated too.
        """
        times = self.add_array(np.arange(len(animation)) / animation.fps)
        samplers: list[dict[str, Any]] = []
        channels = []
        for joint, node in nodes.items():
            if "matrix" in (entry := self.document["nodes"][node]):
                # An animated node may not have one.
                place, rotation, scale = _transform(entry)
                entry.update(translation=place.tolist(), rotation=rotation.as_quat()[0].tolist(), scale=scale.tolist())
                del entry["matrix"]
            tracks = {"rotation": _continuous(animation.rotations[joint].as_quat())}
            tracks |= {"translation": animation.translations[:, joint]} if joint in moved else {}
            for path, values in tracks.items():
                channels.append({"sampler": len(samplers), "target": {"node": node, "path": path}})
                samplers.append({"input": times, "output": self.add_array(values), "interpolation": "LINEAR"})
        others = self.document.get("animations", [])
        taken = [other.get("name") for other in others]
        name = next(free for n in count(1) if (free := name if n == 1 else f"{name} {n}") not in taken)
        self.document["animations"] = [{"name": name, "samplers": samplers, "channels": channels}, *others]

    def to_bytes(self) -> bytes:
        text = json.dumps(self.document, separators=(",", ":")).encode()
        binary = bytes(self.binary) + bytes(-len(self.binary) % 4)
        chunks = [(b"JSON", text + b" " * (-len(text) % 4)), (b"BIN\0", binary)]
        body = b"".join(struct.pack("<I4s", len(content), kind) + content for kind, content in chunks if content)
        return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def _continuous(quaternions: np.ndarray) -> np.ndarray:
    """Choose between q and −q, so that a player that blends their numbers goes the short way."""
    flips = np.where((quaternions[1:] * quaternions[:-1]).sum(axis=1) < 0, -1, 1)
    return quaternions * np.cumprod([1, *flips])[:, None]


@dataclass(frozen=True)
class GlbRig:
    """A file's bones, with the nodes above them.

    Attributes:
        nodes: The node of each of the rig's joints.
        bones: The joints that a skin uses, or all of them in a file with no skin.
        distorting: The joints whose scale is a mirror, zero, or unequal along the axes.
    """

    glb: Glb
    rig: Rig
    nodes: list[int]
    bones: set[int]
    distorting: set[int]


def read_glb_rig(path: Path) -> GlbRig:
    require_size(path, MAX_BYTES, "Export it with smaller textures.")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path.") from None
    try:
        glb = _unpack(content)
        _check_contents(glb)
        return _find_rig(glb)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path}: its JSON is not valid glTF ({str(error)[:80]}). {_AGAIN}") from None


def _unpack(content: bytes) -> Glb:
    if len(content) < 20 or content[:4] != b"glTF":
        raise InputError(f"does not begin as a .glb file does. {_AGAIN}")
    version, length, text_length, kind = struct.unpack_from("<III4s", content, 4)
    if version != 2:
        raise InputError(f"is glTF version {version}. {_AGAIN}")
    if kind != b"JSON" or not 20 + text_length <= length <= len(content):
        raise InputError(f"is cut short or damaged. {_AGAIN}")
    document, rest = json.loads(content[20 : 20 + text_length].rstrip(b"\0")), content[20 + text_length : length]
    binary = rest[8 : 8 + int.from_bytes(rest[:4], "little")] if rest[4:8] == b"BIN\0" else b""
    return Glb(document, bytearray(binary))


def _check_contents(glb: Glb) -> None:
    document = glb.document
    for kind in ("nodes", "skins", "animations", "accessors", "bufferViews", "buffers", "images"):
        if not isinstance(entries := document.get(kind, []), list) or not all(isinstance(e, dict) for e in entries):
            raise InputError(f"`{kind}` is not a list of objects. {_AGAIN}")
    buffers = document.get("buffers", [])
    for entry in (*buffers, *document.get("images", [])):
        if not (uri := entry.get("uri", "data:")).startswith("data:"):
            raise InputError(
                f"refers to '{uri[:80]}', which is outside the file and is never opened. "
                "Export it again with its buffers and textures embedded."
            )
    if buffers and "uri" not in buffers[0] and buffers[0]["byteLength"] > len(glb.binary):
        raise InputError(f"holds {len(glb.binary)} of its {buffers[0]['byteLength']} bytes of data. {_AGAIN}")


def _find_rig(glb: Glb) -> GlbRig:
    entries = glb.document.get("nodes", [])
    parent_of = dict.fromkeys(range(len(entries)), -1)
    for node, entry in enumerate(entries):
        for child in entry.get("children", []):
            if parent_of.get(child) != -1:
                raise InputError(f"node {str(child)[:20]} is missing, or has two parents. {_AGAIN}")
            parent_of[child] = node
    bones = {node for skin in glb.document.get("skins", []) for node in skin["joints"]} or set(parent_of)
    if not bones or not bones <= parent_of.keys():
        raise InputError("has no skeleton, or lacks some of its bones. Export it again with its armature.")

    # Each node that is a bone or above one, after its parent.
    joint_of: dict[int, int] = {}
    for node in sorted(bones):
        lineage = [node]
        while (above := parent_of[lineage[-1]]) >= 0 and len(lineage) <= MAX_DEPTH:
            lineage.append(above)
        for member in reversed(lineage):
            joint_of.setdefault(member, len(joint_of))
        if len(lineage) > MAX_DEPTH or len(joint_of) > MAX_JOINTS:
            raise InputError(
                f"a skeleton may have {MAX_JOINTS} joints, nested {MAX_DEPTH} deep and not in a circle. "
                "Export one character, with only the bones that deform it."
            )
    places, rotations, scales = zip(*(_transform(entries[node]) for node in joint_of), strict=True)
    rig = Rig(
        [str(entries[node].get("name") or f"node_{node}") for node in joint_of],
        [joint_of.get(parent_of[node], -1) for node in joint_of],
        Animation(np.array(places)[None], list(rotations)),
        np.mean(scales, axis=1),
    )
    distorting = {joint for joint, scale in enumerate(scales) if not scale.min() > 0.99 * np.abs(scale).max()}
    return GlbRig(glb, rig, list(joint_of), {joint_of[node] for node in bones}, distorting)


def _transform(node: dict[str, Any]) -> tuple[np.ndarray, Rotation, np.ndarray]:
    def numbers(key: str, default: list[float]) -> np.ndarray:
        values = np.array(node.get(key, default), dtype=float)
        if values.shape != (len(default),) or not (np.abs(values) <= MAX_VALUE).all():
            raise InputError(f"the {key} of '{str(node.get('name'))[:40]}' needs {len(default)} numbers. {_AGAIN}")
        return values

    if "matrix" not in node:
        rotation = Rotation.from_quat([numbers("rotation", [0, 0, 0, 1])])
        return numbers("translation", [0, 0, 0]), rotation, numbers("scale", [1, 1, 1])
    matrix = numbers("matrix", [0] * 16).reshape(4, 4).T
    scale = np.linalg.norm(matrix[:3, :3], axis=0) * np.sign(np.linalg.det(matrix[:3, :3]))
    return matrix[:3, 3], Rotation.from_matrix([matrix[:3, :3] / scale if scale.all() else np.eye(3)]), scale
