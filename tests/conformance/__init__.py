"""What every ready-made handler must do. To cover a new one, add a `Case` in `cases/`."""
