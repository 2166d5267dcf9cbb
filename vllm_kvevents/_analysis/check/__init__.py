"""What to change and what that will gain, from the diagnosis and the plan together."""
