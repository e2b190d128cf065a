"""How bytes travel between ranks: through MPI, through shared memory, or through both."""
