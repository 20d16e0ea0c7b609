"""Using a trained motion model: what `hf_rlft.load` returns, and the `generate` command."""
