"""How ranks share the work. It is applied to the model from outside."""
