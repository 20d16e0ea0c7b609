from tests.text import lists

CASES = {"text": (lists.conformance_recipe, {"sft": {}}, ("Ada needs tea and rice. The list:", "out.jsonl"))}
