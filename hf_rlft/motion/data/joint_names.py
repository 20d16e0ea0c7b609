"""Finding a body's joints among a rig's, by their names and by a user's map."""

import logging
import re
from pathlib import Path

from hf_rlft.data.textfiles import name_key
from hf_rlft.data.yaml_files import parse_yaml, read_yaml_text
from hf_rlft.errors import InputError, suggest
from hf_rlft.motion.data.bvh import END_SITE, Capture

logger = logging.getLogger(__name__)

SIDES = ("Left", "Right")
# From the tip inwards, with the likeliest name first. A joint is sought among the ancestors of the one before it,
# which settles whether "Shoulder" is a collar or an upper arm, and whether "Leg" is a thigh or a shin.
_LIMBS = (
    {
        "Foot": ("ankle", "foot"),
        "Leg": ("knee", "lowerleg", "lowleg", "loleg", "shin", "calf", "tibia", "leg"),
        "UpLeg": ("upleg", "upperleg", "thigh", "thighbend", "femur", "hip", "leg"),
    },
    {
        "Hand": ("wrist", "hand"),
        "ForeArm": ("elbow", "forearm", "forearmbend", "lowerarm", "lowarm", "loarm", "radius"),
        "Arm": ("upperarm", "uparm", "arm", "shldr", "shldrbend", "humerus", "shoulder"),
    },
)
_TOE_NAMES = ("toebase", "toe", "toes", "toe0", "ball", "forefoot", "foot")
_FILLERS = {"jnt", "joint", "bone", "bind", "def"}

REQUIRED = [*(side + part for limb in _LIMBS for side in SIDES for part in reversed(limb)), "Head"]
OPTIONAL = [f"{side}Toe" for side in SIDES]
# The torso is placed by the body's shape, as no two rigs divide it alike.
_TORSO = ("Hips", "Spine", "Spine1", "Spine2", "Neck", "LeftShoulder", "RightShoulder")
_MEANINGS = {
    "UpLeg": "hip",
    "Leg": "knee",
    "Foot": "ankle",
    "Arm": "shoulder",
    "ForeArm": "elbow",
    "Hand": "wrist",
    "Head": "base of the skull",
}
_MOST_NAMES_SHOWN = 120


def read_joint_map(source: dict[str, str] | str | None) -> dict[str, str]:
    """Return a map from our joint names to a rig's, given it or the path of a YAML or JSON file."""
    where, entries = "joint_map", source or {}
    if isinstance(entries, str | Path):
        where = str(entries)
        # JSON may be indented with tabs, which YAML forbids.
        entries = parse_yaml(read_yaml_text(Path(entries).expanduser()).expandtabs(2), where, as_text=True)
    if not isinstance(entries, dict) or not all(isinstance(name, str) and name for name in entries.values()):
        raise InputError(f"{where}: needs lines such as `LeftHand: NAME_IN_YOUR_FILES`.")
    ours = {name.lower(): name for name in (*REQUIRED, *OPTIONAL, *_TORSO)}
    joint_map = {}
    for key, name in entries.items():
        if (our_name := ours.get("".join(_words(str(key))))) is None:
            raise InputError(
                f"{where}: '{key}' is not one of our joints, which go on the left. {suggest(key, REQUIRED + OPTIONAL)}"
            )
        joint_map[our_name] = name.strip()
    if unused := [our_name for our_name in joint_map if our_name in _TORSO]:
        logger.warning("%s: %s need no entry, as the torso is placed by the body's shape.", where, ", ".join(unused))
    return joint_map


def check_joint_map(joint_map: dict[str, str], names: set[str], where: Path) -> None:
    """Refuse a name that no file has, since a guess would otherwise hide the slip."""
    known = {name_key(name) for name in names}
    for our_name, name in joint_map.items():
        if name_key(name) not in known:
            raise InputError(
                f"joint_map: {our_name} is '{name}', but {where} has no such joint. {suggest(name, names)}"
            )


def find_joints(capture: Capture, joint_map: dict[str, str]) -> dict[str, int]:
    """Return the index of each `REQUIRED` joint, and of the toes where the rig has them."""
    by_name = {name_key(name): joint for joint, name in reversed(list(enumerate(capture.names)))}
    # A folder may hold several rigs, so an entry applies to the files that have its joint.
    found = {our_name: by_name[name_key(name)] for our_name, name in joint_map.items() if name_key(name) in by_name}
    endings = {joint: _endings(name) for joint, name in enumerate(capture.names) if not name.endswith(END_SITE)}

    def seek(our_name: str, spellings: list[str], among: list[int]) -> None:
        matches = (joint for spelling in spellings for joint in among if spelling in endings.get(joint, ()))
        if our_name not in found and (joint := next((j for j in matches if j not in found.values()), None)) is not None:
            found[our_name] = joint

    # The deepest first: a target such as "ik_foot_l" hangs from the root, and is not part of the body.
    everywhere = sorted(endings, key=lambda joint: -len(capture.ancestors(joint)))
    seek("Head", ["head"], list(endings))
    for side in SIDES:
        for limb in _LIMBS:
            among = everywhere
            for part, names in limb.items():
                seek(side + part, _spellings(side, names), among)
                among = capture.ancestors(found[side + part]) if side + part in found else among
        if (foot := found.get(f"{side}Foot")) is not None:
            seek(f"{side}Toe", _spellings(side, _TOE_NAMES), [j for j in endings if foot in capture.ancestors(j)])

    if missing := [our_name for our_name in REQUIRED if our_name not in found]:
        theirs = [capture.names[joint] for joint in endings]
        shown = ", ".join(theirs[:_MOST_NAMES_SHOWN]) + (", ..." if len(theirs) > _MOST_NAMES_SHOWN else "")
        raise InputError(
            f"{capture.path}: cannot tell which joints are {', '.join(missing)}. "
            "Write this in a YAML file, and name it as `joint_map`:\n"
            + "".join(
                f"    {our_name}: NAME  # the {_MEANINGS[re.sub('Left|Right', '', our_name)]}\n" for our_name in missing
            )
            + f"  The file's joints are: {shown}"
        )
    if len({found[our_name] for our_name in REQUIRED}) < len(REQUIRED):
        twice = [our_name for our_name in REQUIRED if sum(found[other] == found[our_name] for other in REQUIRED) > 1]
        raise InputError(f"joint_map: {twice[0]} and {twice[1]} need joints of their own in {capture.path}.")
    return found


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def _endings(name: str) -> set[str]:
    """Return a name less any number of its first words, which drops prefixes such as `mixamorig:` and `Bip01`."""
    words = [word for word in _words(name) if word not in _FILLERS]
    return {"".join(words[start:]) for start in range(max(len(words) - 5, 0), len(words))}


def _spellings(side: str, names: tuple[str, ...]) -> list[str]:
    marks = (side.lower(), side[0].lower())
    return [spelling for name in names for mark in marks for spelling in (mark + name, name + mark)]
