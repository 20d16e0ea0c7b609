"""The motion VQ-VAE, the text-motion encoders, and the LM that speaks in codes."""
