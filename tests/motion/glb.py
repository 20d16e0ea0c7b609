"""A player of .glb files that shares no code with the library, and a character as Blender exports Mixamo's."""

import json
import struct

import numpy as np
from scipy.spatial.transform import Rotation


def pack(document, binary=b""):
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text
    chunks += struct.pack("<I4s", len(binary), b"BIN\0") + binary if binary else b""
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks


def matrices(translation, rotation, scale):
    rotation = Rotation.from_quat(rotation).as_matrix().reshape(-1, 3, 3)
    result = np.tile(np.eye(4), (max(len(rotation), np.size(translation) // 3), 1, 1))
    result[:, :3, :3], result[:, :3, 3] = rotation * scale, translation
    return result


class Player:
    def __init__(self, path):
        content = path.read_bytes()
        magic, version, length, text_length = struct.unpack_from("<4sIII", content)
        assert (magic, version, length, length % 4, text_length % 4) == (b"glTF", 2, len(content), 0, 0)
        self.document, self.binary = json.loads(content[20 : 20 + text_length]), content[28 + text_length :]
        self.nodes, self.tracks = self.document["nodes"], {}
        animation = self.document["animations"][0]
        for channel in animation["channels"]:
            sampler, target = animation["samplers"][channel["sampler"]], channel["target"]
            assert "matrix" not in self.nodes[target["node"]]
            self.times = self.read(sampler["input"])[:, 0]
            self.tracks[target["node"], target["path"]] = self.read(sampler["output"]).astype(float)
        self.world = self.play(self.tracks)

    def read(self, index):
        accessor = self.document["accessors"][index]
        offset = self.document["bufferViews"][accessor["bufferView"]]["byteOffset"]
        assert offset % 4 == 0
        width = {"SCALAR": 1, "VEC3": 3, "VEC4": 4, "MAT4": 16}[accessor["type"]]
        kind = {5123: "<u2", 5125: "<u4", 5126: "<f4"}[accessor["componentType"]]
        return np.frombuffer(self.binary, kind, accessor["count"] * width, offset).reshape(-1, width)

    def play(self, tracks):
        world = {}

        def visit(index, above):
            node, defaults = self.nodes[index], {"translation": [0, 0, 0], "rotation": [0, 0, 0, 1], "scale": [1, 1, 1]}
            local = matrices(*(tracks.get((index, key), node.get(key, value)) for key, value in defaults.items()))
            world[index] = above @ (np.reshape(node["matrix"], (4, 4)).T if "matrix" in node else local)
            for child in node.get("children", []):
                visit(child, world[index])

        for root in self.document["scenes"][0]["nodes"]:
            visit(root, np.tile(np.eye(4), (len(self.times), 1, 1)))
        return world

    def transforms(self, names):
        index = {node.get("name", "").removeprefix("mixamorig:"): i for i, node in enumerate(self.nodes)}
        return np.stack([self.world[index[name]] for name in names], axis=1)

    def joints(self, names):
        return self.transforms(names)[..., :3, 3]


def character(arms_down=0.0, heading=0.0):
    """Return the JSON of a figure with legs of 1 m, in centimetres under a scaled armature, whose bones are rolled."""
    bones = [("Hips", None, (0, 116, 0)), ("Spine", "Hips", (0, 130, 0)), ("Spine1", "Spine", (0, 145, 0))]
    bones += [("Neck", "Spine1", (0, 165, 0)), ("Head", "Neck", (0, 175, 0))]
    for side, x in (("Left", 1), ("Right", -1)):
        limbs = [("UpLeg", (10, 110, 0)), ("Leg", (10, 60, 0)), ("Foot", (10, 10, 0)), ("ToeBase", (10, 2, 12))]
        limbs += [("Shoulder", (5, 160, 0)), ("Arm", (20, 160, 0)), ("ForeArm", (50, 160, 0)), ("Hand", (75, 160, 0))]
        for name, place in limbs:
            parent = {"UpLeg": "Hips", "Shoulder": "Spine1"}.get(name, bones[-1][0])
            bones.append((side + name, parent, (x * place[0], *place[1:])))

    random = np.random.default_rng(0)
    armature = matrices([0, 0, 0], Rotation.from_euler("x", 90, degrees=True).as_quat(), 0.01)[0]
    world, index = {None: armature}, {None: 0}
    nodes = [{"name": "Armature"}]
    for name, parent, place in bones:
        world[name] = matrices(np.array(place) / 100, random.normal(size=4), 0.01)[0]
        local = np.linalg.inv(world[parent]) @ world[name]
        if name in ("LeftArm", "RightArm"):
            lowered = Rotation.from_euler("z", -np.sign(place[0]) * arms_down, degrees=True).as_matrix()
            local[:3, :3] = np.linalg.inv(world[parent][:3, :3]) @ lowered @ world[name][:3, :3]
        index[name] = len(nodes)
        nodes[index[parent]].setdefault("children", []).append(len(nodes))
        parts = {
            "translation": local[:3, 3].tolist(),
            "rotation": Rotation.from_matrix(local[:3, :3]).as_quat().tolist(),
        }
        nodes.append({"name": f"mixamorig:{name}"} | ({"matrix": local.T.ravel().tolist()} if "Leg" in name else parts))
    turned = matrices([0, 0, 0], Rotation.from_euler("y", heading, degrees=True).as_quat(), 1)[0]
    nodes[0]["matrix"] = (turned @ armature).T.ravel().tolist()
    return {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0, len(nodes)]}],
        # A mesh may be named as a bone is.
        "nodes": [*nodes, {"name": "Head_", "mesh": 0, "skin": 0}],
        "skins": [{"joints": list(range(1, len(nodes)))}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "material": 0}]}],
        "materials": [{"name": "skin", "extensions": {"VENDOR_unknown": {"kept": [1, 2]}}}],
        "accessors": [{"bufferView": 0, "componentType": 5126, "type": "VEC3", "count": 3}],
        "bufferViews": [{"buffer": 0, "byteOffset": 0, "byteLength": 36}],
        "buffers": [{"byteLength": 36}],
        "animations": [{"name": "a turn", "channels": [], "samplers": []}],
    }


MESH = np.eye(3, dtype="<f4").tobytes()
