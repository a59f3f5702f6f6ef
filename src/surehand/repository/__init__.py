"""Private. From the SOURCE on a command line to the models to serve."""
