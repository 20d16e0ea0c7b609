from tests.summarization import chats

CASES = {"summarization": (chats.conformance_recipe, {"sft": {}}, ("Ada: Shall we meet at the park?", "out.jsonl"))}
