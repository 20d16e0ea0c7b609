"""From logged episodes, in any of their formats, to one table."""

# It says what to install, before a reader fails to import its library.
import hf_rlft.online_dt.rewards
