"""The Online Decision Transformer: a policy pretrained on logged episodes, which then improves by acting.

INPUT is the return to aim for, or `default`, to an episode as .gif or .png. It takes --sample.
"""

from importlib.util import find_spec

from hf_rlft.errors import InputError

for _package in ("gymnasium", "h5py", "minari"):
    if find_spec(_package) is None:
        raise InputError(f"The Online Decision Transformer needs {_package}. Run `pip install 'hf-rlft[online-dt]'`.")
