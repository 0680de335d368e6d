"""Copies of a run's metrics in W&B and TensorBoard, made where they cannot harm training.

The worker (`mirror`) starts a `keeper`, which starts a `follower` for each sink. Each process hears
how training ended on its standard input, and says lines for the log on its standard output.
"""
