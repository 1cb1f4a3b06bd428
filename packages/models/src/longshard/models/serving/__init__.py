"""Write a sparse model as a stock type, in the form that transformers, vLLM, SGLang or mlx-lm runs sparsely."""

from .choice import check_servable, serving_report
from .export import export_for_serving, write_for_serving

__all__ = ["check_servable", "export_for_serving", "serving_report", "write_for_serving"]
