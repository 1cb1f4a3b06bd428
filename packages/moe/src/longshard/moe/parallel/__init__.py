"""Expert parallelism: each rank holds some of a layer's experts, and tokens are sent to them and back."""
