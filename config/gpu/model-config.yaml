# The gpu profile, for 4 cores, 2 GPUs and 16.0 GB of memory.
# For a surehand handler. One that reads only data[0] needs batchSize: 1.

# Each GPU gets one worker. A second would copy the weights.
minWorkers: 2

# TorchServe needs both minWorkers and maxWorkers.
maxWorkers: 2

# This counts requests. With more at once, sorting saves more padding.
batchSize: 64

# A single caller waits this many milliseconds. At 0, batches stay tiny.
maxBatchDelay: 1

# The queue holds 16 batches for each worker. Further requests get a 503.
jobQueueSize: 2048

# These seconds exceed timeout plus chunk_timeout, so a late request just gets a 504.
responseTimeout: 910

# This is a day, since TorchServe only restarts a slow load.
startupTimeout: 86400

# With workers left open, the built-in server starts one for each GPU.
surehand:
  workers: auto
handler: {}
