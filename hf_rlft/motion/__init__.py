"""Text to motion: VQ motion tokens in a pretrained LM, trained by SFT and then GRPO (MoRL, arXiv 2602.14534)."""
