"""Text to motion: VQ motion tokens in a pretrained LM, trained by SFT and then GRPO (MoRL, arXiv 2602.14534).

INPUT is a sentence, a .txt file with one on each line, or - for stdin, to .gif, .npy or .bvh; or a .bvh or .npy file
to caption. It takes --temperature T, and --chain_of_motion with --rounds N and --candidates N.
"""
