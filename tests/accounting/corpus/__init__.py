"""Agent sessions in real text, with and without faults, and the score of their diagnosis."""
