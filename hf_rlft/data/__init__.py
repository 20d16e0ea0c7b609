"""Files as people save them, splits, padded batches, and how we write our own files."""
