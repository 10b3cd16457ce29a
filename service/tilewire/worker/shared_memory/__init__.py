"""System shared memory: clients on this machine pass tensors in their own memory instead of through the socket."""
