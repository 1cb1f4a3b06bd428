"""Other libraries' trainers for parallelized models. Import them from the modules `transformers` and `trl`."""
