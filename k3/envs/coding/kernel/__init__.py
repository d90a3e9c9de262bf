"""Write a fast kernel."""
