"""Private. Making and opening model archives."""
