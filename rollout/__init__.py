"""The agent-environment loop shared by collection, evaluation, replay and interventions."""
