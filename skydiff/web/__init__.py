"""The scanning and operations pages, and the JSON API under them. `explain` works without FastAPI."""
