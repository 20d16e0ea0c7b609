"""Sampling and scoring completions: the fast path, and the plain path that it is checked against.

A batch of rollouts is a `RolloutBatch`. It is made once from lists of token ids, sampling fills in its completions, and
scoring reads them. Read the files in this order:

1. `packing.py` lays a batch out as a prefix tree in one row with no padding, so a token with the same history in
   several rows appears once. The model's own code runs on that row, since most layers treat tokens one by one.
2. `backbone.py` finds the layers that do not, by their structure. They are attention, or mixers such as Mamba.
3. `attention.py` takes attention over through transformers' registry, and gathers the row into padded blocks. No mask
   spans two completions, so the cost is linear in `G`.
4. `mixers.py` runs a mixer on each segment of the tree, from the state in which the segment's parent ended. A mixer
   that fails a trial of that, in its outputs or its gradients, is given whole rows.
5. `whole_rows.py` serves the models whose attention cannot be taken over. Only their linear layers and MLPs share
   tokens.
6. `sampling.py` is the loop. `choosing.py` draws and records each token, by the `settings.py` that
   `trainers/generation.py` reads from TRL's settings. `decoding.py` keeps one copy of each prefix's keys, values and
   states, and remembers them from one turn to the next. `prefix_attention.py` attends to them, and `graphs.py` replays
   a step.
7. `scoring.py` gives the log-probabilities, and `head.py` applies the head only at the positions and tokens that count.
8. `layers.py` has leaner stand-ins for linear layers, `products.py` has quicker products on a CPU, and `reuse.py` hands
   the sampler's results to the update. `trainers/memory.py` decides when there is room for these, and `compiling.py`
   takes their place under `torch_compile`.
9. `support.py` rules models out by their structure, and then compares each way of sharing with `plain.py` on the first
   batch. `paths.py` picks between the ways, for sampling and scoring separately.

An encoder-decoder keeps its own attention and cache. `seq2seq.py` encodes each distinct source once, and passes a
source's rows through cross-attention as one long row.

`input_hook.py` is the one way in which a model adds a vector to each completion token's embedding, or to the state that
the head reads. Summarization's countdown and copy gate plug in there, and so work on both paths.

With sharded weights, a pass of the model is a series of collective calls, so every process must make the same passes
whatever its rows. The update therefore reads an encoder's sources in one band, gives ZeRO-3's mixers whole rows, and
still runs one token when no row has an advantage. Sampling cannot keep in step, so it runs on weights that
`trainers/sharding.py` has gathered.
"""
