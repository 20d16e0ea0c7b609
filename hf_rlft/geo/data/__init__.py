"""From images to embedded patches, and from those to areas and tasks."""
