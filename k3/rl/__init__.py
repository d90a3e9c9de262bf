"""Rollouts, and learning on-policy from a verifier's reward or from a teacher's."""
