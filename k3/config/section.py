"""The base of every typed block of a recipe or a site."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Immutable and closed to unknown keys; a field's docstring is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
