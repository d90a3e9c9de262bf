"""The artifact store, which is the only cache."""
