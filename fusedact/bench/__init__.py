"""The table of shapes and the harness that `fusedact bench`, `fusedact check` and the full benchmark share."""
