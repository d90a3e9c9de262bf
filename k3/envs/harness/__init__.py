"""An environment inside a harness: more tools, skills, memory, a managed context, sub-agents."""
