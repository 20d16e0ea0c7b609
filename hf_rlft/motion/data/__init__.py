"""Captioned clips, from files to a `DatasetDict`, and the features that describe a pose."""
