"""What to change: each change is replayed, and one ranking orders the gains."""
