"""Users' files as records, documents, conversations and problems. Needs neither Ray nor torch."""
