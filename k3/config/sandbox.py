"""Where a site runs a model's programs."""

from k3.config.section import Section


class SandboxConfig(Section):
    pass
