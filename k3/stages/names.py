"""The specialists' stage names, which are also their roles as parents."""

from k3.config.tasks import DOMAINS, EFFORTS, Domain, Effort


def specialist_name(domain: Domain, effort: Effort) -> str:
    return f"rl-{domain}-{effort}"


SPECIALISTS = {
    name: name for name in (specialist_name(d, e) for d in DOMAINS for e in reversed(EFFORTS))
}
