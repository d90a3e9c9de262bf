"""Agent: reach a goal with a shell, a budget and no procedure."""
