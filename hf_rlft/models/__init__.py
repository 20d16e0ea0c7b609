"""Loading a pretrained model, and saving and opening a system's own."""
