"""One description of a call, and the way from it to a backend and back."""
