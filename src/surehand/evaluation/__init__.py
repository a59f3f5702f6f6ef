"""Private. What `tune` and `compare` share: the user's samples, and when two answers agree."""
