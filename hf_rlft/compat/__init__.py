"""Every private name of TRL, transformers and PEFT that we rely on, in a file for each library."""
