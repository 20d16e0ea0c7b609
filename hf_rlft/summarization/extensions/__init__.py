"""What we add to the paper's model. It plugs in as the language model's attribute `steering`."""
