"""The steps that decide what of a corpus is kept, and in what form."""
