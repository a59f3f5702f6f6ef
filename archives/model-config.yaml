# TorchServe's keys, as `surehand pack` writes them.
# Without both of these it starts a worker for each CPU, and each loads the model.
minWorkers: 1
maxWorkers: 1
batchSize: 64
maxBatchDelay: 5
jobQueueSize: 1024
# Above timeout plus chunk_timeout, so that a late request gets a 504 and the worker lives.
responseTimeout: 910
startupTimeout: 86400

surehand:
  workers: auto  # on KServe, one for each GPU
handler: {}
