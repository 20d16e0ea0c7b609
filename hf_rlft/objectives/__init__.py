"""Pure tensor maths. Nothing here knows a trainer, a config or a process."""
