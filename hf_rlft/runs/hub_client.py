"""What downloading from the Hub and uploading to it share: the form of an id, and the reason for a failure."""

import re

from huggingface_hub.errors import HfHubHTTPError

HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")


def hub_reason(error: Exception) -> str:
    """The client's own first line often lacks what the server said."""
    if isinstance(error, HfHubHTTPError):
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        return f"{status}: {' '.join(error.server_message.split())[:300]}" if error.server_message else status
    return " ".join(str(error).split())[:300] or type(error).__name__
