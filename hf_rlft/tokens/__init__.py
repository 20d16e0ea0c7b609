"""Adding a codebook to a language model, and the grammar of a valid output."""
