"""Build a web page."""
