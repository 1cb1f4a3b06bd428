"""What a decoder layer computes around its attention: its parts, norms and hyper-connections."""
