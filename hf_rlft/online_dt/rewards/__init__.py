"""The environment, which gives the rewards, and the episodes that are played in it."""

from importlib.util import find_spec

from hf_rlft.errors import InputError

# Here, since every module that needs the extra imports this package first.
for _package in ("gymnasium", "h5py", "minari"):
    if find_spec(_package) is None:
        raise InputError(f"The Online Decision Transformer needs {_package}. Run `pip install 'hf-rlft[online-dt]'`.")
