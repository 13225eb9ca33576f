"""How ranks reach each other: MPI for messages, process groups for tensors."""
