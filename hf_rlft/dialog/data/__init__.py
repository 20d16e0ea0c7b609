"""From VisDial files and image features to prepared data."""
