"""Reading the stored states and Trainer checkpoints of every release. `cibext._pickles` opens pickles."""
