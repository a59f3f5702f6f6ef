"""Private. Ways to run a module faster: with the same answers, or with answers that are checked."""
