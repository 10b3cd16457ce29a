"""An HTTP process: the routes, request parsing, and dispatch to the workers. It does not import torch."""
