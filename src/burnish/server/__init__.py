"""The team server: keys, a queue of jobs, published environments and deployments."""
