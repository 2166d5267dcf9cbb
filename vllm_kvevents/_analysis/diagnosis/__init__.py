"""Why a prompt missed: where it diverged, from which request, and what that cost."""
