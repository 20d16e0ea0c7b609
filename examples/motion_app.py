"""The `app.py` of a Gradio Space. Set the Space's variable MODEL to the Hub id of a motion model."""

import os

from hf_rlft.motion import launch_app

# A Space names the address to listen on in GRADIO_SERVER_NAME.
launch_app(os.environ["MODEL"], host=os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1"))
