"""Private. A classic handler that runs a SageMaker inference script, in place of AWS's toolkit."""
