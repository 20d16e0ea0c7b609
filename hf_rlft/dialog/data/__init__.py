"""From VisDial files and image features to prepared data, and from that to batches of tokens."""
