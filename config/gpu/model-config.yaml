# The gpu profile, for 4 cores, 2 GPUs and 16.0 GB of memory.
# For a surehand handler. One that reads only data[0] needs batchSize: 1.

# One for each GPU: a second would hold the weights twice.
minWorkers: 2

# TorchServe ignores either of these without the other.
maxWorkers: 2

# Requests, not items: the more together, the better they sort.
batchSize: 64

# Milliseconds that a lone caller waits. At 0, batches stay tiny.
maxBatchDelay: 1

# 16 batches for each worker. More get a 503 at once, instead of a long wait.
jobQueueSize: 2048

# Seconds. Above timeout plus chunk_timeout, so a late request gets a 504, not a kill.
responseTimeout: 910

# Seconds. A load that is cut short only starts again.
startupTimeout: 86400

# With workers left open, the built-in server starts one for each GPU.
surehand:
  workers: auto
handler: {}
