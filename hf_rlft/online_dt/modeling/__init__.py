"""The model, its action distributions and its folder."""
