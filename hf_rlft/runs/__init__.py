"""Recipes, and the folder that a run writes.

`pipeline.py` takes a recipe from its data to its results, for any `System` (`system.py`), through these files:

1. `recipe.py` reads the recipe and applies flags. `configs.py` checks it and builds each stage's config, and
   `scorers.py` builds its rewards and costs. `user_code.py` decides which of a user's modules may be imported. A
   top-level key is declared in `recipe.py`, and a key of every stage in `keys.py`.
2. `data.py` opens the data, through the system's `DataReader`.
3. `claim.py` decides whether the folder (`folder.py`) may be used, which stages a change outdates, and which settings
   are free to change. Only the files on a folder's receipt (`hf_rlft/data/receipts.py`) are ever deleted.
4. Each stage gets a `Run` (`run.py`). Its `train` adds the callbacks that log (`metrics.py`), save and resume
   (`checkpoints.py`), and stop on a signal (`interrupts.py`) or on divergence (`divergence.py`).
5. The system's evaluation gives `Measure`s, to which `results.py` adds intervals. `user_scores.py` measures a user's
   own functions. The card, the report and `hub.py` present the results.

`processes.py` has what several processes need to agree on. `serving.py` is the server behind `hf-rlft app`, and answers
only the routes of Gradio that the page uses.
"""
