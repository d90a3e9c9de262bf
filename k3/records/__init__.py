"""The data types that packages hand to each other."""
