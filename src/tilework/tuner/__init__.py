"""`tilework tune`: races the candidates of a model's layers within a budget, and saves the results as a plugin."""
