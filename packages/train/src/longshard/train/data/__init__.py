"""From text files to batches, and from batches to the tokens of one rank."""
