from tests.geo import scenes

CASES = {"geo": (scenes.conformance_recipe, scenes.FIXED_DATA, scenes.EXAMPLE)}
