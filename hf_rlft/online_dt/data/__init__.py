"""From logged episodes, in any of their formats, to one table."""
