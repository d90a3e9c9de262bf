"""A language model as a function from messages to a message."""

from k3.language.model import open_language_model
from k3.language.request import LanguageModel, LanguageModelError, RequestRefused

__all__ = ["LanguageModel", "LanguageModelError", "RequestRefused", "open_language_model"]
