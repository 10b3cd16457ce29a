"""The processes of a service, and the memory and sockets between them. It does not import torch."""
