"""Write the files beside an export's weights. They are the source's, changed only where the model now differs.

transformers writes these files in the dialect of its own release, which the older releases inside servers refuse or
misread. Whatever could read the source can read a copy.
"""

from .config import BASE_CONFIG, has_other_vocabulary, is_multimodal_folder, write_base_config, write_config
from .generation import write_generation_config
from .model_card import write_model_card
from .quantization import QuantizedFormat, choose_quantization, quantized_format, quantized_in_releases
from .remote_code import download_code
from .sources import local_folder
from .tokenizer import copy_processor, copy_tokenizer, tokenizer_digest, write_tokenizer

__all__ = [
    "BASE_CONFIG",
    "QuantizedFormat",
    "choose_quantization",
    "copy_processor",
    "copy_tokenizer",
    "download_code",
    "has_other_vocabulary",
    "is_multimodal_folder",
    "local_folder",
    "quantized_format",
    "quantized_in_releases",
    "tokenizer_digest",
    "write_base_config",
    "write_config",
    "write_generation_config",
    "write_model_card",
    "write_tokenizer",
]
