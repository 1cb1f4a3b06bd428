"""Write a sparse model as a stock type, in the form that transformers, vLLM, SGLang or mlx-lm runs sparsely."""

from .choice import check_servable, serving_report

__all__ = ["check_servable", "serving_report"]
