"""Tokens that are added to a model, grammars over its tokens, and tokenizing a user's text.

`codebook.py` adds tokens, and `text.py` tokenizes text. `grammar.py` has the public `Grammar`.

`masks.py` says what the rollouts ask of a grammar: a `Follower` of each row while sampling, and a `Trace` of whole
completions for scoring. `parts.py` gives these from a table, for a grammar that is a list of parts. `matching.py` gives
them from llguidance, for which `lark.py` writes the grammar and `spelling.py` reads the tokenizer. `processor.py` puts
a follower into transformers' `generate`.
"""
