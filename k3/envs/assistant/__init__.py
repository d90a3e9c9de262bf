"""Agent: mail, chat, notes and course apps, over simulated days."""
