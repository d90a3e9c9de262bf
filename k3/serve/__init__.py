"""An OpenAI-compatible server over one or several engines."""
