# One center server, which workers reach asynchronously.
kind: server
address: null # HOST:PORT of a standalone `easgd.center`; if null, EASGD_SERVER, or else rank 0 hosts the center
timeout: 300 # seconds to wait for the center, at the start or in an outage
worker_id: null # this worker's name at a standalone center; the host name and a suffix if null

# For a hosted center. A standalone one has flags of the same names.
lost_after: 10 # seconds of silence before a worker's data is handed out again
absence: 30 # seconds without a step before a worker must restart from the center
