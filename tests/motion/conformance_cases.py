from tests.motion import clips

CASES = {
    "motion": (clips.conformance_recipe, clips.FIXED_DATA, ("a person jumps", "out.npy")),
    "motion_captioning": (clips.captioning_recipe, {"sft": {}}, lambda home: (str(home / clips.A_CLIP), "out.txt")),
}
