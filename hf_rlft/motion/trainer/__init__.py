"""The trainers, the examples that they make from clips, and the checks of a recipe before it trains."""
