from tests.dialog import worlds

# A game's samples follow from its step and its dialog, so even self-play is the same on any number of processes.
CASES = {"dialog": (worlds.conformance_recipe, {"sft": {}, "rl": {}}, ("drawn", "game.json"))}
