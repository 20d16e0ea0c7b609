"""A mannequin of capsules, skinned to any rig with a body's joints, as a glTF file."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.motion.data.bvh import END_SITE
from hf_rlft.motion.data.gltf import INDICES, VERTICES, Glb
from hf_rlft.motion.data.joint_names import SIDES
from hf_rlft.motion.data.rig import Animation, Rig
from hf_rlft.motion.data.skeleton import shortest_arc, unit

# Linear red, green and blue. The sides have the GIF's colours.
_COLORS = {"Left": (0.01, 0.18, 0.63), "Right": (0.81, 0.1, 0.0), "Middle": (0.45, 0.47, 0.5)}
# The radii at the two ends of each bone, in legs.
_LIMB_RADII = {
    ("UpLeg", "Leg"): (0.09, 0.065),
    ("Leg", "Foot"): (0.065, 0.045),
    ("Arm", "ForeArm"): (0.058, 0.045),
    ("ForeArm", "Hand"): (0.045, 0.033),
}
_LEG = (("UpLeg", "Leg"), ("Leg", "Foot"))
_AROUND, _RINGS = 16, 5


class _Capsule(NamedTuple):
    material: str
    joint: int
    start: np.ndarray
    end: np.ndarray
    radii: tuple[float, float]


def to_figure(
    rig: Rig, found: dict[str, int], animation: Animation, name: str, to_y_up: Rotation | None = None
) -> bytes:
    """Return a `.glb` file.

    Args:
        found: The rig's joints by our names.
        to_y_up: Turns the whole figure, for a rig with another up axis.
    """
    to_y_up = Rotation.identity() if to_y_up is None else to_y_up
    joints = [joint for joint, joint_name in enumerate(rig.names) if not joint_name.endswith(END_SITE)]
    nodes = {joint: node for node, joint in enumerate(joints)}
    glb = Glb({"asset": {"version": "2.0", "generator": "hf-rlft"}, "scene": 0}, bytearray())
    for joint in joints:
        children = [nodes[child] for child in rig.children(joint) if child in nodes]
        place, rotation = rig.rest.translations[0, joint].tolist(), rig.rest.rotations[joint].as_quat()[0].tolist()
        entry = {"name": rig.names[joint], "translation": place, "rotation": rotation}
        glb.add("nodes", entry | ({"children": children} if children else {}))
    roots = [nodes[joint] for joint in rig.children(-1)]
    armature = glb.add("nodes", {"name": "Armature", "rotation": to_y_up.as_quat().tolist(), "children": roots})

    positions, rotations = rig.play(rig.rest)
    positions = to_y_up.apply(positions[0])
    binds = np.tile(np.eye(4), (len(joints), 1, 1))
    binds[:, :3, :3] = [(to_y_up * rotations[joint]).inv().as_matrix()[0] for joint in joints]
    binds[:, :3, 3:] = -binds[:, :3, :3] @ positions[joints, :, None]
    # glTF's matrices are in column order.
    glb.add("skins", {"joints": list(nodes.values()), "inverseBindMatrices": glb.add_array(binds.swapaxes(1, 2))})
    leg = sum(np.linalg.norm(positions[found[f"Left{a}"]] - positions[found[f"Left{b}"]]) for a, b in _LEG)
    capsules = list(_capsules(rig, positions, found, float(leg)))
    primitives = [_primitive(glb, material, capsules, nodes, float(leg)) for material in _COLORS]
    glb.add("meshes", {"name": "Figure", "primitives": primitives})
    glb.add("scenes", {"nodes": [armature, glb.add("nodes", {"name": "Figure", "mesh": 0, "skin": 0})]})
    shifts = np.abs(animation.translations - rig.rest.translations).max(axis=(0, 2))
    glb.add_animation(name, animation, nodes, np.flatnonzero(shifts > 1e-6 * leg).tolist())
    return glb.to_bytes()


def _capsules(rig: Rig, positions: np.ndarray, found: dict[str, int], leg: float) -> Iterator[_Capsule]:
    at = {name: positions[joint] for name, joint in found.items()}
    hips = (at["LeftUpLeg"] + at["RightUpLeg"]) / 2
    up = unit(at["Head"] - hips)
    forward = unit(np.cross(at["LeftArm"] - at["RightArm"], up))
    spine = [found["Head"]]
    while (parent := rig.parents[spine[-1]]) >= 0:
        spine.append(parent)
    # A root on the floor is no part of the body.
    spine = spine[: 1 + int(np.linalg.norm(positions[spine] - hips, axis=1).argmin())]
    for child, joint in pairwise(spine):
        # The torso narrows to a neck near the shoulders' height.
        below = (at["LeftArm"] - positions[[joint, child]]) @ up / leg
        start, end = np.interp(below, [0, 0.1, 0.2, 0.4, 0.55], [0.055, 0.125, 0.145, 0.12, 0.135])
        yield _Capsule("Middle", joint, positions[joint], positions[child], (start, end))
    crown = at["Head"] + 0.1 * leg * up
    yield _Capsule("Middle", found["Head"], at["Head"] + 0.03 * leg * up, crown, (0.09, 0.11))
    nose = at["Head"] + leg * (0.05 * up + 0.11 * forward)
    yield _Capsule("Middle", found["Head"], crown + 0.09 * leg * forward, nose, (0.02, 0.025))
    for side in SIDES:
        for (start, end), radii in _LIMB_RADII.items():
            yield _Capsule(side, found[side + start], at[side + start], at[side + end], radii)
        for name, radius in ((f"{side}UpLeg", 0.09), (f"{side}Arm", 0.058)):
            joint = found[name]
            while joint not in spine and (parent := rig.parents[joint]) >= 0:
                if np.linalg.norm(positions[parent] - at[name]) > 0.5 * leg:
                    break
                yield _Capsule("Middle", parent, positions[parent], positions[joint], (radius, radius))
                joint = parent
        wrist, ankle = at[f"{side}Hand"], at[f"{side}Foot"]
        fingers = wrist + 0.1 * leg * unit(wrist - at[f"{side}ForeArm"])
        yield _Capsule(side, found[f"{side}Hand"], wrist, fingers, (0.033, 0.042))
        toe = at.get(f"{side}Toe", ankle + leg * (0.16 * forward - 0.07 * up))
        yield _Capsule(side, found[f"{side}Foot"], ankle, toe + 0.03 * leg * up, (0.05, 0.035))


def _primitive(glb: Glb, material: str, capsules: list[_Capsule], nodes: dict[int, int], leg: float) -> dict:
    capsules = [capsule for capsule in capsules if capsule.material == material]
    # A sphere about +Y, whose two halves are pulled apart. Each pole is a ring too small to see.
    quarter = np.linspace(0, np.pi / 2 - 0.01, _RINGS)
    latitude, longitude = np.meshgrid([*-quarter[::-1], *quarter + 1e-3], np.arange(_AROUND) * 2 * np.pi / _AROUND)
    latitude, longitude = latitude.T.ravel(), longitude.T.ravel()
    sphere = np.stack([np.cos(latitude) * np.sin(longitude), np.sin(latitude), np.cos(latitude) * np.cos(longitude)], 1)
    half = (latitude > 0).astype(int)
    corner = np.arange(len(sphere) - _AROUND)
    beside = corner - corner % _AROUND + (corner + 1) % _AROUND
    triangles = np.stack([corner, beside, beside + _AROUND, corner, beside + _AROUND, corner + _AROUND], 1).ravel()

    points, normals = [], []
    for _, _, start, end, radii in capsules:
        normals.append(shortest_arc(np.array([0.0, 1.0, 0.0]), end - start).apply(sphere))
        points.append(np.array([start, end])[half] + normals[-1] * leg * np.array(radii)[half, None])
    first = np.eye(4)[:1]
    joints = np.repeat([nodes[capsule.joint] for capsule in capsules], len(sphere))[:, None] * first
    attributes = {
        "POSITION": np.concatenate(points),
        "NORMAL": np.concatenate(normals),
        "JOINTS_0": joints.astype(np.uint16),
        "WEIGHTS_0": first.repeat(len(joints), axis=0),
    }
    indices = (np.arange(len(capsules))[:, None] * len(sphere) + triangles).ravel().astype(np.uint32)
    surface = {"baseColorFactor": [*_COLORS[material], 1], "metallicFactor": 0, "roughnessFactor": 0.7}
    return {
        "attributes": {name: glb.add_array(values, VERTICES) for name, values in attributes.items()},
        "indices": glb.add_array(indices, INDICES),
        "material": glb.add("materials", {"name": material, "pbrMetallicRoughness": surface}),
    }
