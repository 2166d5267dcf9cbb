"""Turns streams and traces into figures and explanations. It prints nothing."""
