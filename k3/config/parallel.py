"""How a site spreads training over devices."""

from k3.config.section import Section


class ParallelConfig(Section):
    pass
