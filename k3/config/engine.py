"""How a site samples from a model."""

from k3.config.section import Section


class EngineConfig(Section):
    pass
